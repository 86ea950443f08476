"""Leslie Smith's one-cycle policy, and the range test that finds its bounds."""

import math
from typing import Annotated, Any

from pydantic import Field
from torch.optim import Optimizer

from anyzero.errors import warn
from anyzero.optim.schedules._schedule import (
    Amount,
    Iteration,
    PerGroup,
    Schedule,
    Steps,
    between,
    checked,
    per_group,
)

_Length = Annotated[Amount, Field(gt=0)]
_SECOND_BETA = 0.99  # DeepSpeed's cycle sets it, whatever the optimizer had


class LRRangeTest(Schedule):
    """A schedule that grows without end.

    Each `step_size` steps add `step_rate` times the lowest rate.
    """

    @checked
    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: PerGroup = 1e-3,
        lr_range_test_step_size: _Length = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: Iteration = -1,
    ) -> None:
        self.min_lrs = per_group(optimizer, "lr_range_test_min_lr", lr_range_test_min_lr)
        self.step_size, self.step_rate = lr_range_test_step_size, lr_range_test_step_rate
        self.staircase = lr_range_test_staircase
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[Any]:
        intervals = self.last_epoch / self.step_size
        growth = 1 + self.step_rate * (math.floor(intervals) if self.staircase else intervals)
        return [rate * growth for rate in self.min_lrs]

    def _add_group(self, rate: float) -> None:
        super()._add_group(rate)
        self.min_lrs.append(self.min_lrs[-1])


class OneCycle(Schedule):
    """A schedule that rises and falls once, and then decays. The first beta moves the other way."""

    @checked
    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: PerGroup,
        cycle_max_lr: PerGroup,
        decay_lr_rate: Amount = 0.0,
        cycle_first_step_size: _Length = 2000,
        cycle_second_step_size: Amount | None = None,
        cycle_first_stair_count: Steps = 0,
        cycle_second_stair_count: Steps | None = None,
        decay_step_size: Amount = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: PerGroup = 0.8,
        cycle_max_mom: PerGroup = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: Iteration = -1,
    ) -> None:
        self.min_lrs = per_group(optimizer, "cycle_min_lr", cycle_min_lr)
        self.max_lrs = per_group(optimizer, "cycle_max_lr", cycle_max_lr)
        self.min_moms = per_group(optimizer, "cycle_min_mom", cycle_min_mom)
        self.max_moms = per_group(optimizer, "cycle_max_mom", cycle_max_mom)
        self._rise = cycle_first_step_size, cycle_first_stair_count
        self._fall = (
            cycle_first_step_size if cycle_second_step_size is None else cycle_second_step_size,
            cycle_first_stair_count
            if cycle_second_stair_count is None
            else cycle_second_stair_count,
        )
        self.total_size = self._rise[0] + self._fall[0]
        self.step_ratio = self._rise[0] / self.total_size
        self.decay_lr_rate, self.decay_mom_rate = decay_lr_rate, decay_mom_rate
        self.decay_step_size = decay_step_size
        self.cycle_momentum = cycle_momentum and "betas" in optimizer.defaults
        if cycle_momentum and not self.cycle_momentum:
            warn("OneCycle leaves the momentum alone, since the optimizer has no betas.")
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[Any]:
        rates = between(self.min_lrs, self.max_lrs, self._height())
        return [rate / (1 + self.decay_lr_rate * self._decay_intervals()) for rate in rates]

    def get_mom(self) -> list[tuple[float, float]] | None:
        """Each group's betas. As in DeepSpeed, the very first step has the lowest momentum."""
        if not self.cycle_momentum:
            return None
        betas = between(self.max_moms, self.min_moms, self._height() if self.last_epoch else 1)
        growth = 1 + self.decay_mom_rate * self._decay_intervals()
        return [(beta * growth, _SECOND_BETA) for beta in betas]

    def step(self, batch_iteration: int | None = None) -> None:
        super().step(batch_iteration)
        for group, betas in zip(self.optimizer.param_groups, self.get_mom() or (), strict=False):
            group["betas"] = betas

    def _add_group(self, rate: float) -> None:
        super()._add_group(rate)
        for values in (self.min_lrs, self.max_lrs, self.min_moms, self.max_moms):
            values.append(values[-1])

    def _height(self) -> float:
        """0 at the ends of the cycle and after it, and 1 at its peak."""
        steps = self.last_epoch
        if steps >= self.total_size:
            return 0.0
        rising = steps <= self._rise[0]
        length, stairs = self._rise if rising else self._fall
        from_end = steps if rising else self.total_size - steps
        return math.floor(from_end * stairs / length) / stairs if stairs else from_end / length

    def _decay_intervals(self) -> float:
        past_cycle = max(0, self.last_epoch - self.total_size)
        return past_cycle / self.decay_step_size if self.decay_step_size else 0.0
