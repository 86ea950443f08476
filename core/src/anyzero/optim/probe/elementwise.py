"""Refuse, by name, an optimizer that would not give the result that it gives in plain PyTorch."""

import torch
from torch.optim import Optimizer

from anyzero.errors import ConfigError
from anyzero.optim.kinds import ELEMENTWISE, is_known, is_made_for_placeholder, kind_of
from anyzero.optim.probe.trials import samples, small_shape, try_out

_SHAPE, _CUT = (160, 144), 1000  # large enough that factored optimizers do factor it
_NOT_ELEMENTWISE = "its step depends on more than one element at a time"


def require_steppable(optimizer: Optimizer, device: torch.device) -> None:
    """Raise unless it can step on master weights in place of its parameters, with no closure."""
    state = [
        optimizer.state.get(p, {}) for group in optimizer.param_groups for p in group["params"]
    ]
    # State that it has already moves to the masters, but a twin would lack it.
    if is_known(optimizer) or (any(state) and not any(map(is_made_for_placeholder, state))):
        return
    try:
        for group in optimizer.param_groups:
            for parameter in group["params"][:1]:
                given = samples(small_shape(parameter.dim()), device)
                if not try_out(optimizer, group, given)[0].any():
                    raise ValueError("it does not update the tensors that are in its groups")
    except Exception as error:
        raise ConfigError(
            f"{type(optimizer).__name__} cannot be stepped by the engine: {_reason(error)}. Use "
            "one that takes dense gradients, needs no closure and makes its state as it steps."
        ) from error


def require_elementwise(optimizer: Optimizer, device: torch.device) -> None:
    """Raise unless it can step on flat shards. LAMB and Muon can, by rules of their own."""
    if not is_known(optimizer) and (reason := _why_not_elementwise(optimizer, device)):
        raise ConfigError(
            f"{type(optimizer).__name__} cannot step on flat shards: {reason}. "
            "Use an element-wise optimizer, such as AdamW or SGD, or use stage 0."
        )


def require_fit_for_boxes(optimizer: Optimizer, device: torch.device) -> None:
    """Raise unless it can step on one box of a split parameter, as it must at every stage."""
    if kind_of(optimizer) in ELEMENTWISE:
        return
    reason = _NOT_ELEMENTWISE if is_known(optimizer) else _why_not_elementwise(optimizer, device)
    if reason:
        raise ConfigError(
            f"{type(optimizer).__name__} cannot step on a model that param_specs= splits: "
            f"{reason}. Use an element-wise optimizer, such as AdamW or SGD."
        )


def _why_not_elementwise(optimizer: Optimizer, device: torch.device) -> str | None:
    given = samples(_SHAPE, device)
    slices = given.flatten(1).tensor_split([_CUT], dim=1)
    try:
        for group in optimizer.param_groups:
            whole = try_out(optimizer, group, given)[0].flatten()
            sliced = torch.cat([try_out(optimizer, group, part)[0] for part in slices])
            if not (whole - sliced).norm() < 1e-4 * whole.norm():
                return _NOT_ELEMENTWISE
    except Exception as error:
        return _reason(error) or type(error).__name__
    return None


def _reason(error: Exception) -> str:
    if isinstance(error, KeyError):
        return "it needs state that it made for the parameters when it was built"
    return str(error).rstrip(".")
