"""1-bit Adam."""

from collections.abc import Iterable
from typing import Any

from anyzero.optim.classes.one_bit.base import OneBitOptimizer, defaults_of, require_counts


class OneBitAdam(OneBitOptimizer):
    """AdamW for `freeze_step` steps, whose variance then stays as it is."""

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
    ) -> None:
        require_counts(freeze_step=freeze_step)
        self.freeze_step = freeze_step
        defaults = defaults_of(lr, bias_correction, betas, eps, eps_inside_sqrt, weight_decay)
        super().__init__(params, defaults)

    def _exact_steps_by(self, step: int) -> int:
        return min(step, self.freeze_step)
