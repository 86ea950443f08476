"""Get and set this rank's part of a parameter's master weights, gradient or optimizer state.

The parts are DeepSpeed's: the flattened parameter, padded with zeros, in equal pieces in the order
of the ranks. Scripts rely on that. A rank's shard of a flat is cut elsewhere, so the values pass
between the ranks, and every rank makes each call.
"""

from collections.abc import Callable
from functools import partial

import torch

from anyzero.errors import AnyzeroError
from anyzero.optim.access import safe_get_full_optimizer_state, safe_set_full_optimizer_state
from anyzero.zero.full_values import (
    safe_get_full_fp32_param,
    safe_get_full_grad,
    safe_set_full_fp32_param,
    safe_set_full_grad,
)
from anyzero.zero.sharded_param import ShardedParam, sharded_param_of


def safe_get_local_fp32_param(param: torch.Tensor) -> torch.Tensor | None:
    """A copy of this rank's part of the master weights, or `None` if it is not trained."""
    return _get("safe_get_local_fp32_param", param, safe_get_full_fp32_param)


def safe_get_local_grad(param: torch.Tensor) -> torch.Tensor | None:
    """A copy of this rank's part of the gradient so far, or `None` if there is no gradient."""
    return _get("safe_get_local_grad", param, safe_get_full_grad)


def safe_get_local_optimizer_state(
    param: torch.Tensor, optim_state_key: str
) -> torch.Tensor | None:
    """A copy of this rank's part of state such as "exp_avg", or `None` if it is not trained."""
    get_full = partial(safe_get_full_optimizer_state, optim_state_key=optim_state_key)
    return _get("safe_get_local_optimizer_state", param, get_full)


def safe_set_local_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    """Give the parameter, and its master weights, each rank's `value` as that rank's part."""
    safe_set_full_fp32_param(param, _joined("safe_set_local_fp32_param", param, value))


def safe_set_local_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    """Replace each rank's part of the gradient so far by its `value`."""
    safe_set_full_grad(param, _joined("safe_set_local_grad", param, value))


def safe_set_local_optimizer_state(
    param: torch.Tensor, value: torch.Tensor, optim_state_key: str
) -> None:
    """Replace each rank's part of state such as "exp_avg" by its `value`."""
    whole = _joined("safe_set_local_optimizer_state", param, value)
    safe_set_full_optimizer_state(param, whole, optim_state_key)


def _get(
    call: str, param: torch.Tensor, get_full: Callable[[torch.Tensor], torch.Tensor | None]
) -> torch.Tensor | None:
    owner = _owner(call, param)
    if not owner.flat.trainable:
        return None
    _meet(call, owner)
    if (whole := get_full(param)) is None:
        return None
    length, rank = _length_of_part(owner), owner.flat.group.ranks.rank
    own = owner.own_box(whole).reshape(-1)[rank * length : (rank + 1) * length]
    return torch.cat([own, own.new_zeros(length - len(own))])


def _joined(call: str, param: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """The whole tensor that the ranks' parts make. Collective."""
    owner = _owner(call, param)
    transport, ranks, length = owner.transport, owner.flat.group.ranks, _length_of_part(owner)
    with transport.agreement.reporting(call):
        _meet(call, owner)
        lengths = transport.coordinator.exchange([value.numel(), length])
        for rank, (given, wanted) in enumerate(lengths):
            if given != wanted:
                raise ValueError(
                    f"Rank {rank}'s part of {owner.name} has {wanted} elements, but its value has "
                    f"{given}. Give it the shape of what the safe_get_local calls return."
                )
        dtype = torch.promote_types(param.dtype, torch.float32)
        parts = torch.empty(ranks.size, length, dtype=dtype, device=transport.device)
        own = parts[ranks.rank].copy_(value.detach().reshape(-1))
        transport.gather(owner.name, parts, own, ranks).wait()
        return owner.unsplit(parts.view(-1)[: owner.shape.numel()].view(owner.shape))


def _owner(call: str, param: torch.Tensor) -> ShardedParam:
    if (owner := sharded_param_of(param)) is None:
        raise AnyzeroError(f"{call} needs a parameter that an engine has. Call initialize first.")
    return owner


def _meet(call: str, owner: ShardedParam) -> None:
    """DeepSpeed's calls need no other rank, so a script may make one on a single rank."""
    owner.transport.meet(f"{call}({owner.name})", gives_up=True)


def _length_of_part(owner: ShardedParam) -> int:
    return -(-owner.shape.numel() // owner.flat.group.ranks.size)
