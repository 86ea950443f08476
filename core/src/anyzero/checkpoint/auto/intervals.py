"""How long a run goes between two saves, and between two snapshots."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from statistics import median_low

from anyzero.config.schema import CheckpointSettings

_SAVING_SHARE, _SAVING_SHARE_WITH_SNAPSHOTS, _SNAPSHOT_SHARE = 0.01, 0.005, 0.0125
"""The most of a run's time that each may take, unless the user sets its interval."""
_LEAST_SAVE_SECONDS, _LEAST_SNAPSHOT_SECONDS = 60.0, 1.0


@dataclass
class Interval:
    """A number of steps or of seconds that the user has set, or else one that suits the cost."""

    steps: int | None
    seconds: float | None
    suited_to: Callable[[float], float]
    """Gives the seconds for a cost."""
    trials: int
    """How many are measured before their cost is believed. Until then it counts as nothing."""
    costs: list[float] = field(default_factory=list)
    """The seconds of training that each of the last few took away."""
    began: float = field(default_factory=time.monotonic)
    is_cost_partial: bool = False
    """Whether the cost of the work in the background has yet to be added."""

    @staticmethod
    def of_saves(settings: CheckpointSettings) -> "Interval":
        share = _SAVING_SHARE_WITH_SNAPSHOTS if settings.snapshots else _SAVING_SHARE
        rule = partial(seconds_between_saves, 3600 * settings.hours_between_failures, share=share)
        return Interval(settings.save_interval_steps, settings.save_interval_seconds, rule, 1)

    @staticmethod
    def of_snapshots(settings: CheckpointSettings) -> "Interval":
        """The first is due at once, which shows early whether there is room for it."""
        steps, seconds = settings.snapshot_interval_steps, settings.snapshot_interval_seconds
        return Interval(steps, seconds, seconds_between_snapshots, 2, began=-math.inf)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def has_run_out(self) -> bool:
        """By this rank's clock, so the ranks may differ."""
        if self.steps and not self.seconds:
            return False
        cost = median_low(self.costs) if len(self.costs) >= self.trials else 0
        return self.elapsed >= (self.seconds or self.suited_to(cost))

    def ends_at(self, step: int) -> bool:
        return self.steps is not None and step % self.steps == 0

    def note_wait(self, seconds: float) -> None:
        """Training has waited so long for one, which now goes on in the background."""
        self.costs, self.is_cost_partial = [*self.costs[-2:], seconds], True
        self.begin()

    def note_background(self, seconds: float) -> None:
        if self.is_cost_partial:
            self.costs[-1] += seconds
            self.is_cost_partial = False

    def begin(self, seconds_ago: float = 0) -> None:
        self.began = time.monotonic() - seconds_ago


def seconds_between_saves(
    seconds_between_failures: float, cost: float, share: float = _SAVING_SHARE
) -> float:
    """Young and Daly's interval, which loses the least time to saves and failures together."""
    best = math.sqrt(2 * cost * seconds_between_failures)
    return max(best, cost / share, _LEAST_SAVE_SECONDS)


def seconds_between_snapshots(cost: float) -> float:
    return max(cost / _SNAPSHOT_SHARE, _LEAST_SNAPSHOT_SECONDS)
