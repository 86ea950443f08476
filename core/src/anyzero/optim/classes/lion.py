"""Lion (Chen et al., 2023)."""

from collections.abc import Iterable
from typing import Any

from anyzero.optim.classes.base import PlainOptimizer, rounding_once


class Lion(PlainOptimizer):
    """An optimizer that moves a weight by the sign of its momentum, with DeepSpeed's defaults."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def _update(self) -> None:
        for parameter, gradient, group in self._with_gradients():
            mean, (beta1, beta2) = self._advance(parameter, "exp_avg")["exp_avg"], group["betas"]
            with rounding_once(parameter) as weights:
                weights.mul_(1 - group["lr"] * group["weight_decay"])
                weights.sub_(mean.lerp(gradient, 1 - beta1).sign_(), alpha=group["lr"])
            mean.lerp_(gradient, 1 - beta2)
