"""Get and set a parameter's whole master weights or gradient. Every rank makes each call."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from anyzero.errors import AnyzeroError
from anyzero.zero.owners import ParamOwner, ShardedParam, owner_of, sharded_param_of
from anyzero.zero.reduce.gradient import FlatGradient


def safe_get_full_fp32_param(param: torch.Tensor) -> torch.Tensor | None:
    """A copy of the parameter's master weights, or `None` if it is an ordinary one."""
    if (keeper := owner_of(param)) is None:
        return None
    with keeper.transport.together(f"safe_get_full_fp32_param({keeper.name})"):
        return keeper.exact_values().float()


def safe_set_full_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    """Give the parameter, and its master weights, rank 0's `value`."""
    if (keeper := owner_of(param)) is None:
        with torch.no_grad():
            param.copy_(value)
        return
    with keeper.transport.together(f"safe_set_full_fp32_param({keeper.name})"):
        value = _rank_zeros(value, keeper)
        keeper.overwrite(value.to(param.dtype))
        if isinstance(keeper, ShardedParam):
            keeper.flat.weights_of(keeper.position).write_share_of(value)


def safe_get_full_grad(param: torch.Tensor) -> torch.Tensor | None:
    """The gradient so far, in fp32, averaged over the ranks and unscaled. `None` if it has none."""
    if (place := sharded_param_of(param)) is None:
        return param.grad
    with _reduced(place, "safe_get_full_grad") as gradient:
        if not gradient or not any(place.transport.exchange(place.position in gradient.used)):
            return None
        values = place.flat.assemble(gradient.gradient_of(place.position))
        return values.float() / place.model.cadence.loss_scale()


def safe_set_full_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    """Replace the gradient so far by rank 0's `value`."""
    if (place := sharded_param_of(param)) is None:
        param.grad = value.to(param, copy=True)
        return
    with _reduced(place, "safe_set_full_grad") as gradient:
        if not gradient:
            raise AnyzeroError(f"{place.name} is not trained, so it cannot be given a gradient.")
        value = _rank_zeros(value, place) * place.model.cadence.loss_scale()
        if not gradient.is_reduced:
            gradient.serve()
        gradient.gradient_of(place.position).write_share_of(value)
        gradient.used.add(place.position)


def _rank_zeros(value: torch.Tensor, keeper: ParamOwner) -> torch.Tensor:
    """Rank 0's value for a parameter, on the device. Collective."""
    for rank, given in enumerate(keeper.transport.exchange(value.shape)):
        if tuple(given) != keeper.shape:
            raise ValueError(
                f"{keeper.name} has the shape {tuple(keeper.shape)}, "
                f"but the value of rank {rank} has {tuple(given)}."
            )
    dtype = torch.promote_types(value.dtype, torch.float32) if value.is_floating_point() else None
    value = value.detach().to(keeper.transport.device, dtype, copy=True).contiguous()
    keeper.transport.broadcast(keeper.name, value, source=0)
    return value


@contextmanager
def _reduced(place: ShardedParam, call: str) -> Iterator[FlatGradient | None]:
    reducer = place.model.reducer
    reducer.reduce_all()
    with place.transport.together(f"{call}({place.name})"):
        yield next((g for g in reducer.gradients if g.flat is place.flat), None)
