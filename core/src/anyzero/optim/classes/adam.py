"""Adam and AdamW, with a switch for the bias correction."""

from collections.abc import Iterable
from typing import Any

import torch

from anyzero.optim.classes.base import Group, PlainOptimizer, bias_corrections, rounding_once


class Adam(PlainOptimizer):
    """Adam, or AdamW if its weight decay is decoupled."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = True,
        bias_correction: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "decoupled_weight_decay": decoupled_weight_decay,
            "bias_correction": bias_correction,
        }
        super().__init__(params, defaults)

    def _update(self) -> None:
        for parameter, gradient, group in self._with_gradients():
            self._update_one(parameter, gradient, group)

    def _update_one(self, parameter: torch.Tensor, gradient: torch.Tensor, group: Group) -> None:
        if not group["decoupled_weight_decay"]:
            gradient = gradient.add(parameter, alpha=group["weight_decay"])
        state = self._advance_moments(parameter, gradient, group)
        first, second = bias_corrections(group, state["step"])
        denominator = state["exp_avg_sq"].sqrt().div_(second).add_(group["eps"])
        with rounding_once(parameter) as weights:
            if group["decoupled_weight_decay"]:
                weights.mul_(1 - group["lr"] * group["weight_decay"])
            weights.addcdiv_(state["exp_avg"], denominator, value=-group["lr"] / first)
