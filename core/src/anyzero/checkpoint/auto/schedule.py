"""Decide, on all ranks alike, at which steps a run saves, takes a snapshot and stops.

The ranks must act at the same step, though their clocks and signals differ. So each puts its votes
in the all-reduce that every step makes for the gradient's norm, and all act on the sums.
"""

from typing import Any, NamedTuple

from anyzero.checkpoint.auto.intervals import Interval
from anyzero.checkpoint.auto.snapshots.keeper import Snapshots
from anyzero.checkpoint.save.background import BackgroundSaver
from anyzero.optim.outcome import PendingOutcome
from anyzero.zero.model import ShardedModel


class _Votes(NamedTuple):
    """What one rank tells the others in a step, or how many ranks told each thing."""

    stop: int = 0
    save_is_due: int = 0
    is_saving: int = 0
    snapshot_is_due: int = 0
    is_taking_snapshot: int = 0


class Due(NamedTuple):
    """What every rank is to do at the end of a step."""

    stop: bool = False
    save: bool = False
    snapshot: bool = False


class Schedule:
    """One rank's part in the decisions. Rank 0 keeps the time."""

    def __init__(
        self, sharded: ShardedModel, saver: BackgroundSaver, snapshots: Snapshots | None
    ) -> None:
        settings = sharded.policy.config.checkpoint
        self.between_saves = Interval.of_saves(settings)
        self.between_snapshots = Interval.of_snapshots(settings)
        self._saver, self._snapshots = saver, snapshots
        self._keeps_time = sharded.transport.coordinator.rank == 0
        self._threads_slow_training = sharded.policy.device_is_host
        self._late_update: PendingOutcome | None = None

    def votes(self, is_told_to_stop: bool) -> tuple[int, ...]:
        saver, snapshots = self._saver, self._snapshots
        if self._threads_slow_training:
            if not saver.is_running:
                self.between_saves.note_background(saver.processor_seconds)
            if snapshots and not snapshots.is_running:
                self.between_snapshots.note_background(snapshots.processor_seconds)
        votes = _Votes(
            stop=is_told_to_stop,
            save_is_due=self._keeps_time and self.between_saves.has_run_out(),
            is_saving=saver.is_running,
        )
        if snapshots is None:
            return votes
        # The next snapshot raises the error of the last, and so all ranks do at the same step.
        is_due = snapshots.has_failed or (self._keeps_time and self.between_snapshots.has_run_out())
        return votes._replace(snapshot_is_due=is_due, is_taking_snapshot=snapshots.is_running)

    def due_after(self, step: int, update: PendingOutcome) -> Due:
        votes = self._count_votes(update)
        save = self.between_saves.ends_at(step) or (votes.save_is_due and not votes.is_saving)
        snapshot = self.between_snapshots.ends_at(step) or (
            votes.snapshot_is_due and not votes.is_taking_snapshot
        )
        if not (votes.stop or save or snapshot):
            return Due()
        self._late_update = None  # its votes were cast before what is done now
        return Due(bool(_Votes(*update.settle().votes).stop), bool(save), bool(snapshot))

    def notes(self, is_for_snapshot: bool) -> dict[str, Any]:
        """What a run that resumes needs, to go on with the same intervals."""
        return {
            "save_costs": self.between_saves.costs,
            "snapshot_costs": self.between_snapshots.costs,
            "unsaved_seconds": self.between_saves.elapsed if is_for_snapshot else 0,
        }

    def read_notes(self, notes: dict[str, Any]) -> None:
        self.between_saves.costs = notes.get("save_costs", [])
        self.between_snapshots.costs = notes.get("snapshot_costs", [])
        # Or a run that often restarts from snapshots would never get to save.
        self.between_saves.begin(seconds_ago=notes.get("unsaved_seconds", 0))

    def _count_votes(self, update: PendingOutcome) -> _Votes:
        """Where the host runs ahead of the device, they are those of the step before."""
        counted: PendingOutcome | None = update
        if update.is_late:
            counted, self._late_update = self._late_update, update
        return _Votes(*counted.settle().votes) if counted else _Votes()
