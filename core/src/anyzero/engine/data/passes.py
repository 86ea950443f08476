"""The script's passes over the loader, and how a restarted script finds the one that it was in.

A script with no checkpoint code starts its loop over epochs again from the top. So the passes that
it had finished before the restart are empty, and the one that it was in goes on where it stopped.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from anyzero.engine.data.order import Hand
from anyzero.errors import warn


@dataclass(eq=False)
class Pass:
    """One iterator over the loader."""

    number: int
    served: deque[Hand] = field(default_factory=deque)
    """The batches that it has begun to yield, and that no step has consumed yet."""
    steps: int = 0
    is_exhausted: bool = False
    asked_epoch: int | None = None
    """The one that the script had named with `set_epoch`."""


class Passes:
    """The passes that are open, and a count of those that came before them.

    A *look* is a pass from which no step is taken, as for a peek at one batch or an evaluation.
    """

    def __init__(self) -> None:
        self.trained: Pass | None = None
        """The one from which the last step came."""
        self._open: list[Pass] = []
        self._closed_last: Pass | None = None
        self.count = 0
        """How many have begun. One inside a training loop is left out: an empty pass has none."""
        self._looks: set[int] = set()
        self.stopped_in = -1
        """The number of the one from which the last step came, perhaps before a restart."""
        self._is_behind = False
        """Whether a restarted script has yet to step in the pass that it was stopped in."""
        self._are_epochs = True
        """Not so for a script that makes an iterator for each step: `train_batch(iter(loader))`."""

    def begin(self) -> Pass:
        new = Pass(self.count)
        if self.trained not in self._open:
            self.count += 1
            if new.number > self.stopped_in:
                self._looks.add(new.number)
        self._open.append(new)
        return new

    def end(self, ended: Pass) -> None:
        self._open.remove(ended)
        self._closed_last = ended

    def is_repeated(self, this: Pass) -> bool:
        """Whether the script had trained on it already, before the restart."""
        return self._is_behind and this.number <= self.stopped_in and this.number not in self._looks

    def was_look(self, this: Pass) -> bool:
        """Whether the script had begun it before the restart, and taken no step from it."""
        return self._is_behind and this.number < self.stopped_in and this.number in self._looks

    def catch_up(self, this: Pass) -> None:
        """It is the one that the job was stopped in."""
        this.number, self.count, self.trained = self.stopped_in, self.stopped_in + 1, this

    def read_ahead(self) -> Hand | None:
        """The last batch of a pass that has ended before the steps on it have."""
        last = self.trained
        return last.served[-1] if last and last.is_exhausted and last.served else None

    def feeding(self) -> Pass | None:
        """The one from which the next step's micro-batches come."""
        trained = self.trained
        if trained and not (trained.is_exhausted or trained in self._open):
            trained = None  # the script has broken out of it
        candidates = trained, *reversed(self._open), self._closed_last
        return next((each for each in candidates if each and each.served), None)

    def note_step(self, source: Pass) -> None:
        if self.was_look(source):
            warn(
                "Before its restart, the script looked at the loader here and did not train. Now "
                "it trains, from the right position, but its count of epochs is off. Keep such "
                "looks the same in every start, or loop until engine.global_steps is high enough."
            )
            while self.was_look(source):  # the script has left these out
                source.number += 1
        if last := self.trained:
            self._are_epochs = last is source or last.steps != 1 or last.is_exhausted
        source.steps += 1
        self._is_behind &= source.number < self.stopped_in
        self.trained, self.stopped_in = source, max(self.stopped_in, source.number)
        self.count = source.number + 1  # any that have begun since are inside its loop
        self._looks = {n for n in self._looks if n != source.number and n < self.stopped_in}
        if not self._are_epochs:
            self._looks.clear()
        if self._closed_last is not source:
            self._closed_last = None

    def forget_served(self) -> None:
        for each in (self.trained, *self._open, self._closed_last):
            if each:
                each.served.clear()

    def state_dict(self) -> dict[str, Any]:
        if not self._are_epochs:
            return {"stopped_in": -1, "looks": []}
        looks = sorted(number for number in self._looks if number < self.stopped_in)
        return {"stopped_in": self.stopped_in, "looks": looks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stopped_in, self._looks = state["stopped_in"], set(state["looks"])
        self._is_behind = True
