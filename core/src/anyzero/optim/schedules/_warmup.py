"""Schedules that begin with a warm-up."""

import math
from typing import Any, Literal

from torch.optim import Optimizer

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

_Shape = Literal["log", "linear"]


class _Warming(Schedule):
    """A schedule that begins with a warm-up."""

    def __init__(self, optimizer: Optimizer, steps: int, shape: _Shape, iteration: int) -> None:
        self.warmup_num_steps, self.warmup_type = max(2, steps), shape
        super().__init__(optimizer, iteration)

    def _warmth(self) -> float:
        """From 0, which it is for the first two steps, to 1."""
        done = min(max(0, self.last_batch_iteration), self.warmup_num_steps)
        if self.warmup_type == "log":
            return min(1.0, math.log(done + 1, self.warmup_num_steps))
        return done / self.warmup_num_steps


class WarmupLR(_Warming):
    """A schedule that rises to the highest rate, by default the optimizer's own, and stays."""

    _rises_to_own_rates = False

    @checked
    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: Steps = 1000,
        warmup_type: _Shape = "log",
        last_batch_iteration: Iteration = -1,
    ) -> None:
        if warmup_max_lr is None:
            self._rises_to_own_rates = True
            warmup_max_lr = [float(group["lr"]) for group in optimizer.param_groups]
        self.min_lrs = per_group(optimizer, "warmup_min_lr", warmup_min_lr)
        self.max_lrs = per_group(optimizer, "warmup_max_lr", warmup_max_lr)
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)

    def get_lr(self) -> list[Any]:
        return between(self.min_lrs, self.max_lrs, self._warmth())

    def _add_group(self, rate: float) -> None:
        super()._add_group(rate)
        self.min_lrs.append(self.min_lrs[-1])
        self.max_lrs.append(rate if self._rises_to_own_rates else self.max_lrs[-1])


class WarmupDecayLR(WarmupLR):
    """A warm-up, and then a straight line down to the lowest rate at `total_num_steps`."""

    @checked
    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: Amount,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = 0.001,
        warmup_num_steps: Steps = 1000,
        warmup_type: _Shape = "log",
        last_batch_iteration: Iteration = -1,
    ) -> None:
        self.total_num_steps = total_num_steps
        super().__init__(
            optimizer,
            warmup_min_lr,
            warmup_max_lr,
            warmup_num_steps,
            warmup_type,
            last_batch_iteration,
        )

    def get_lr(self) -> list[Any]:
        if self.last_batch_iteration < self.warmup_num_steps:
            return super().get_lr()
        left = max(0, self.total_num_steps - self.last_batch_iteration)
        length = max(1, self.total_num_steps - self.warmup_num_steps)
        return between(self.min_lrs, self.max_lrs, left / length)


class WarmupCosineLR(_Warming):
    """A warm-up to the optimizer's own rate, and then a fall along half a cosine."""

    @checked
    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: Amount,
        warmup_min_ratio: Amount = 0.0,
        warmup_num_steps: Steps = 1000,
        cos_min_ratio: Amount = 0.0001,
        warmup_type: _Shape = "log",
        last_batch_iteration: Iteration = -1,
    ) -> None:
        self.total_num_steps = total_num_steps
        self.warmup_min_ratio, self.cos_min_ratio = warmup_min_ratio, cos_min_ratio
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)

    def get_lr(self) -> list[Any]:
        lowest, fraction = self._position()
        return between([rate * lowest for rate in self.base_lrs], self.base_lrs, fraction)

    def get_lr_ratio(self) -> float:
        """The rate, as a share of the optimizer's own."""
        lowest, fraction = self._position()
        return lowest + (1 - lowest) * fraction

    def _position(self) -> tuple[float, float]:
        """The lowest ratio of this part of the schedule, and how far from that to 1 it now is."""
        past_warmup = self.last_epoch - self.warmup_num_steps
        if not self.last_epoch:  # as in DeepSpeed, the first step has a rate of 0
            lowest, fraction = 0.0, 0.0
        elif past_warmup <= 0:
            lowest, fraction = self.warmup_min_ratio, self._warmth()
        else:
            progress = min(1, past_warmup / max(1, self.total_num_steps - self.warmup_num_steps))
            lowest, fraction = self.cos_min_ratio, (1 + math.cos(math.pi * progress)) / 2
        return lowest, fraction
