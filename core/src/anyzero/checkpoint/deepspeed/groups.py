"""Make one optimizer's parameter groups from those of the stages and of the experts."""

from collections.abc import Collection, Sequence
from typing import Any

from anyzero.checkpoint.deepspeed import pickles
from anyzero.checkpoint.deepspeed.files import State
from anyzero.checkpoint.load import schedules
from anyzero.optim import settings


class Groups:
    """The groups of the unsplit model's optimizer, and the scheduler that goes with them.

    A stage lacks a group in which it had no parameter, so groups are known by their settings.
    DeepSpeed moves experts out of each group into a new one, and here they go back.
    """

    def __init__(self) -> None:
        self.settings: list[State] = []
        self._origins: list[tuple[State, int, int]] = []
        """For each: the scheduler of a rank that had it, its number there, and of how many."""

    def add(
        self, groups: Sequence[State], schedule: State, of_experts: Collection[int]
    ) -> list[int]:
        """Returns the number here of each of a rank's groups."""
        schedule = pickles.rebuilt(schedule, "lr_scheduler")
        rates, numbers = schedule.get("_last_lr", ()), dict[int, int]()
        for index in sorted(range(len(groups)), key=lambda index: index in of_experts):
            own = settings.of_group(pickles.rebuilt(groups[index], "optimizer"))
            own.pop("step", None)  # each parameter has its own
            if index < len(rates):  # an elastic checkpoint has no rates but its scheduler's
                own.setdefault("lr", rates[index])
            if of_experts:
                own = {key: value for key, value in own.items() if key not in ("name", "moe")}
            taken = () if index in of_experts else numbers.values()
            alike = (n for n, other in enumerate(self.settings) if n not in taken and other == own)
            numbers[index] = next(alike, len(self.settings))
            if numbers[index] == len(self.settings):
                self.settings.append(own)
                self._origins.append((schedule, index, len(groups)))
        return [numbers[index] for index in range(len(groups))]

    def scheduler(self) -> Any:
        """Its state, which is empty if there was none."""
        return schedules.regrouped(self._origins) if self._origins else None
