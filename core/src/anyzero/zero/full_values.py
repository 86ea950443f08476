"""Get and set a parameter's full master weights or gradient. Every rank makes each call.

The values are the unsplit model's, even where a `ParamSpec` gives each rank only a box.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

from anyzero.errors import AnyzeroError
from anyzero.zero.owners import ParamOwner, owner_of
from anyzero.zero.reduce.gradient import FlatGradient
from anyzero.zero.sharded_param import ShardedParam, sharded_param_of


def safe_get_full_fp32_param(param: torch.Tensor) -> torch.Tensor | None:
    """A copy of the parameter's master weights, or `None` if it is an ordinary one."""
    if (owner := owner_of(param)) is None:
        return None
    with owner.transport.together(f"safe_get_full_fp32_param({owner.name})"):
        values = owner.exact_values().float()
        return owner.unsplit(values) if isinstance(owner, ShardedParam) else values


def safe_set_full_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    """Give the parameter, and its master weights, rank 0's `value`."""
    if (owner := owner_of(param)) is None:
        with torch.no_grad():
            param.copy_(value)
        return
    with owner.transport.together(f"safe_set_full_fp32_param({owner.name})"):
        value = _from_rank_zero(value, owner)
        owner.overwrite(value.to(param.dtype))
        if isinstance(owner, ShardedParam):
            owner.flat.weights_of(owner.position).write_share_of(value)


def safe_get_full_grad(param: torch.Tensor) -> torch.Tensor | None:
    """The gradient so far, in fp32, reduced over the ranks and unscaled. `None` if it has none."""
    if (owner := sharded_param_of(param)) is None:
        return param.grad
    coordinator = owner.transport.coordinator
    with _reduced(owner, "safe_get_full_grad") as gradient:
        if not gradient or not any(coordinator.exchange(owner.position in gradient.used)):
            return None
        own = owner.flat.assemble(gradient.gradient_of(owner.position))
        if not gradient.is_reduced:  # only other boxes have a gradient, and this buffer is stale
            own.zero_()
        return owner.unsplit(own).float() / owner.model.reducer.loss_scale


def safe_set_full_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    """Replace the gradient so far by rank 0's `value`."""
    if (owner := sharded_param_of(param)) is None:
        param.grad = value.to(param, copy=True)
        return
    with _reduced(owner, "safe_set_full_grad") as gradient:
        if not gradient:
            raise AnyzeroError(f"{owner.name} is not trained, so it cannot be given a gradient.")
        value = _from_rank_zero(value, owner) * owner.model.reducer.loss_scale
        gradient.overwrite(owner.position, value)


def safe_update_full_grad_vectorized(
    param_list: Iterable[torch.Tensor],
    update_func: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
) -> None:
    """Replace each gradient by `update_func(gradient, param)`. One at a time is whole."""
    for param in param_list:
        if (gradient := safe_get_full_grad(param)) is not None:
            safe_set_full_grad(param, update_func(gradient, param))


def _from_rank_zero(value: torch.Tensor, owner: ParamOwner) -> torch.Tensor:
    """This rank's box of the value that rank 0 gave, on the device. Collective."""
    transport = owner.transport
    shape = owner.unsplit_shape if isinstance(owner, ShardedParam) else tuple(owner.shape)
    for rank, given in enumerate(transport.coordinator.exchange(value.shape)):
        if tuple(given) != shape:
            raise ValueError(
                f"{owner.name} has the shape {shape}, "
                f"but the value of rank {rank} has {tuple(given)}."
            )
    dtype = torch.promote_types(value.dtype, torch.float32) if value.is_floating_point() else None
    value = value.detach().to(transport.device, dtype, copy=True).contiguous()
    transport.broadcast(value, transport.mesh.everyone)
    return owner.own_box(value) if isinstance(owner, ShardedParam) else value


@contextmanager
def _reduced(owner: ShardedParam, call: str) -> Iterator[FlatGradient | None]:
    reducer = owner.model.reducer
    reducer.reduce_all()
    with owner.transport.together(f"{call}({owner.name})"):
        yield next((g for g in reducer.gradients if g.flat is owner.flat), None)
