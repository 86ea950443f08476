"""Muon (Jordan et al., 2024) for hidden matrices, and Adam for the other parameters."""

from collections.abc import Iterable
from typing import Any

import torch

from anyzero.hal.accelerator import get_accelerator
from anyzero.optim.classes.adam import Adam
from anyzero.optim.classes.base import Group, PlainOptimizer, exact, rounding_once

MUON_DEFAULTS = {"lr": 0.02, "momentum": 0.95, "weight_decay": 0.0, "ns_method": "gram"}
ADAM_DEFAULTS = {
    "lr": 3e-4,
    "betas": (0.9, 0.95),
    "eps": 1e-10,
    "weight_decay": 0.0,
    "decoupled_weight_decay": True,
    "bias_correction": True,
}
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315


class Muon(Adam):
    """Muon and Adam in one optimizer. Each group says by `use_muon` which of the two steps it."""

    def __init__(self, param_groups: Iterable[Group]) -> None:
        PlainOptimizer.__init__(self, param_groups, {})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        defaults = MUON_DEFAULTS if param_group["use_muon"] else ADAM_DEFAULTS
        super().add_param_group(defaults | param_group)

    def _update_one(self, parameter: torch.Tensor, gradient: torch.Tensor, group: Group) -> None:
        if not group["use_muon"]:
            super()._update_one(parameter, gradient, group)
            return
        state = self.state[parameter]
        if state.get("momentum_buffer") is None:
            state["momentum_buffer"] = torch.zeros_like(gradient)
        state["momentum_buffer"] = momentum = exact(state["momentum_buffer"])
        momentum.lerp_(gradient, 1 - group["momentum"])
        direction = gradient.lerp(momentum, group["momentum"])
        # A convolution's filters are the rows of one matrix. Other tensors are stacks of matrices.
        matrices = direction.flatten(1) if direction.dim() == 4 else direction
        rows, columns = matrices.shape[-2:]
        direction = _orthogonalise(matrices, group["ns_method"]).reshape(parameter.shape)
        with rounding_once(parameter) as weights:
            weights.mul_(1 - group["lr"] * group["weight_decay"])
            weights.sub_(direction, alpha=group["lr"] * max(1, rows / max(1, columns)) ** 0.5)


def _orthogonalise(matrices: torch.Tensor, method: str) -> torch.Tensor:
    """Five Newton-Schulz iterations, which bring every singular value near 1."""
    rows, columns = matrices.shape[-2:]
    wide: torch.Tensor = matrices.mT if rows > columns else matrices
    wide = wide / (torch.linalg.vector_norm(wide, dim=(-2, -1), keepdim=True) + 1e-7)
    if not wide.is_cpu and get_accelerator().is_fp16_supported():
        wide = wide.half()
    # A run of iterations needs only the small Gram matrix, but rounding errors grow along it.
    runs = (2, 3) if method == "gram" and rows != columns else (1,) * 5
    for iterations in runs:
        gram = wide @ wide.mT
        product = factor = _factor(gram)
        for _ in range(iterations - 1):
            gram = factor @ gram @ factor
            factor = _factor(gram)
            product = factor @ product
        wide = product @ wide
    return wide.mT if rows > columns else wide


def _factor(gram: torch.Tensor) -> torch.Tensor:
    factor = (gram @ gram).mul_(_QUINTIC).add_(gram, alpha=_CUBIC)
    factor.diagonal(dim1=-2, dim2=-1).add_(_LINEAR)
    return factor
