"""1-bit LAMB."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch

from anyzero.optim.classes.base import Group, exact
from anyzero.optim.classes.one_bit.base import OneBitOptimizer, defaults_of, require_counts, root_of


class OneBitLamb(OneBitOptimizer):
    """LAMB for `freeze_step` steps, whose variance and mean trust ratio then stay as they are.

    A factor on the frozen ratio follows how the variance would have changed since.
    """

    _SHAPED = (*OneBitOptimizer._SHAPED, "exp_avg_sq_fresh")
    _SCALARS: ClassVar[dict[str, float]] = {"lamb_coeff_freeze": 0.0, "last_factor": 1.0}

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        freeze_step: int = 100_000,
        bias_correction: bool = False,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        coeff_beta: float = 0.9,
        factor_max: float = 4.0,
        factor_min: float = 0.5,
        factor_threshold: float = 0.1,
    ) -> None:
        require_counts(freeze_step=freeze_step)
        if not (0 <= min_coeff <= max_coeff and 0 < factor_min <= factor_max):
            raise ValueError("min_coeff and factor_min must be from 0 to max_coeff and factor_max")
        if not (0 <= coeff_beta < 1 and factor_threshold >= 0):
            raise ValueError("coeff_beta must be from 0 to below 1, and factor_threshold 0 or more")
        self.freeze_step, self.coeff_beta = freeze_step, coeff_beta
        self.factor_max, self.factor_min = factor_max, factor_min
        self.factor_threshold = factor_threshold
        self._trust_ratios: dict[torch.Tensor, torch.Tensor] = {}
        """Those of the last step."""
        defaults = defaults_of(lr, bias_correction, betas, eps, eps_inside_sqrt, weight_decay)
        super().__init__(params, defaults | {"max_coeff": max_coeff, "min_coeff": min_coeff})

    def _exact_steps_by(self, step: int) -> int:
        return min(step, self.freeze_step)

    def _update(self) -> None:
        self._trust_ratios = {}
        super()._update()

    def _root(self, parameter: torch.Tensor, group: Group) -> torch.Tensor:
        return root_of(self.state[parameter]["exp_avg_sq"], group)

    def _move(self, parameter: torch.Tensor, group: Group, direction: torch.Tensor) -> None:
        """Only an exact step comes here."""
        state = self.state[parameter]
        direction.add_(parameter, alpha=group["weight_decay"])
        of_weights, of_direction = exact(parameter).norm(), direction.norm()
        is_defined = (of_weights > 0) & (of_direction > 0)
        ratio = (of_weights / of_direction).clamp(group["min_coeff"], group["max_coeff"])
        mean = state["lamb_coeff_freeze"]
        mean.copy_(torch.where(is_defined, mean.lerp(ratio, 1 - self.coeff_beta), mean))
        state["exp_avg_sq_fresh"].copy_(state["exp_avg_sq"])
        self._move_by(parameter, group, direction, ratio.masked_fill(~is_defined, 1))

    def _end_frozen_step(
        self, parameter: torch.Tensor, group: Group, direction: torch.Tensor, root: torch.Tensor
    ) -> None:
        state, (beta1, beta2) = self.state[parameter], group["betas"]
        # No rank has the mean gradient, but the change in the momentum gives it roughly.
        gradient = (direction * root).sub_(state["exp_avg"], alpha=beta1).div_(1 - beta1)
        state["exp_avg_sq_fresh"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        torch.mul(direction, root, out=state["exp_avg"])
        factor = (root / root_of(state["exp_avg_sq_fresh"], group)).max()
        if group["weight_decay"]:  # whose part of the direction owes nothing to the variance
            without_decay = direction.norm()
            direction.add_(parameter, alpha=group["weight_decay"])
            share = (without_decay / direction.norm()).nan_to_num(0).clamp(max=1)
            factor = factor * share + (1 - share)
        last, change = state["last_factor"], self.factor_threshold
        factor = factor.clamp(self.factor_min, self.factor_max)
        last.copy_(factor.clamp(last * (1 - change), last * (1 + change)))
        mean = state["lamb_coeff_freeze"]  # 0 if the warm-up never had a ratio
        self._move_by(parameter, group, direction, mean.masked_fill(mean == 0, 1) * last)

    def _move_by(
        self, parameter: torch.Tensor, group: Group, direction: torch.Tensor, ratio: torch.Tensor
    ) -> None:
        self._trust_ratios[parameter] = ratio
        parameter.sub_(direction.mul_(ratio), alpha=self._rate(parameter, group))
