"""LAMB (You et al., 2020), in DeepSpeed's variant."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from anyzero.optim.classes.base import Group, PlainOptimizer, bias_corrections, exact


class Lamb(PlainOptimizer):
    """Adam's direction, scaled for each parameter by its norm over that direction's norm.

    The ratio is kept between `min_coeff` and `max_coeff`. The bias correction is in neither norm.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
    ) -> None:
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "eps_inside_sqrt": eps_inside_sqrt,
            "weight_decay": weight_decay,
            "max_coeff": max_coeff,
            "min_coeff": min_coeff,
        }
        super().__init__(params, defaults)

    def _update(self, sum_over_ranks: Callable[[torch.Tensor], None] | None = None) -> None:
        """With `sum_over_ranks`, each parameter is this rank's shard of one."""
        stepping, norms = list(self._with_gradients()), []
        if not stepping:
            return
        for parameter, gradient, group in stepping:
            self._advance_moments(parameter, gradient, group)
            pair = exact(parameter), self._direction(parameter, group)
            norms += [torch.linalg.vector_norm(tensor).float() for tensor in pair]
        squares = torch.stack([norm.to(norms[0].device) for norm in norms]).square()
        if sum_over_ranks:
            sum_over_ranks(squares)
        of_weights, of_directions = squares.sqrt().view(-1, 2).unbind(1)
        ratios, are_defined = of_weights / of_directions, (of_weights > 0) & (of_directions > 0)
        for (parameter, _, group), ratio, is_defined in zip(
            stepping, ratios, are_defined, strict=True
        ):
            trust = ratio.clamp(group["min_coeff"], group["max_coeff"]).masked_fill(~is_defined, 1)
            first, second = bias_corrections(group, self.state[parameter]["step"])
            # Working the direction out again saves keeping a copy of every one.
            direction = self._direction(parameter, group).mul_(trust.to(parameter.device))
            parameter.sub_(direction, alpha=group["lr"] * second / first)

    def _direction(self, parameter: torch.Tensor, group: Group) -> torch.Tensor:
        state, eps = self.state[parameter], group["eps"]
        mean: torch.Tensor = state["exp_avg"]
        square = state["exp_avg_sq"]
        root = square.add(eps).sqrt_() if group["eps_inside_sqrt"] else square.sqrt().add_(eps)
        return mean.div(root).add_(parameter, alpha=group["weight_decay"])
