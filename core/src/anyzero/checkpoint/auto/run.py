"""A run that resumes by itself, saves now and then, and saves and exits when it is told to stop.

The ranks must act at the same step, though their clocks and signals differ. So each puts its votes
in the all-reduce that every step makes for the gradient's norm, and all act on the sums.
"""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from anyzero._text import log_line, printable
from anyzero._torch_private import is_called_from
from anyzero.checkpoint.auto import resuming
from anyzero.checkpoint.auto.intervals import Interval
from anyzero.checkpoint.auto.signals import StopSignals
from anyzero.checkpoint.checkpointer import Checkpointer
from anyzero.checkpoint.failures import failing_together
from anyzero.checkpoint.format import durable
from anyzero.checkpoint.format.manifest import DamageError
from anyzero.checkpoint.format.values import Decoder
from anyzero.checkpoint.load.loader import LoadOptions, find_checkpoint
from anyzero.checkpoint.save import background
from anyzero.checkpoint.save.writer import SaveFolder, Writer
from anyzero.checkpoint.state.components import Components
from anyzero.checkpoint.state.model import plain_name
from anyzero.comm.exiting import fatal_error
from anyzero.comm.launcher_link import SAVED_STATUS
from anyzero.errors import AnyzeroError, CheckpointError, CommunicationError, ConfigError, warn
from anyzero.mesh.coordinator import Coordinator
from anyzero.optim.optimizer import ShardedOptimizer, all_optimizers, send_votes
from anyzero.optim.outcome import PendingOutcome
from anyzero.zero.model import ShardedModel
from anyzero.zero.owners import shape_of
from anyzero.zero.sharded_param import sharded_param_of

TAG_PREFIX = "auto_step"
PATIENCE_AT_THE_END = 300.0
"""Seconds for which a rank that has finished waits for the others, to save the last steps."""

_KEPT = 2
_NOTES = "auto_dir"
"""The key of the client state under which a run leaves notes for the one that resumes it."""
_EVERYTHING = LoadOptions(True, True, True, True, allow_pickle=False, custom_load_fn=None)
_TRAINERS = {
    ("transformers.trainer",): "transformers' Trainer, which has save_steps and "
    "resume_from_checkpoint",
    ("lightning.pytorch.trainer", "pytorch_lightning.trainer"): "Lightning's Trainer, which has "
    "ModelCheckpoint and ckpt_path",
}

_Loaded = tuple[str, dict[str, Any]] | tuple[None, None]
_runs: list["ResumableRun"] = []
"""Those that have yet to finish. It keeps their engines alive, for the save of the last steps."""


class _Votes(NamedTuple):
    """What one rank tells the others in a step, or how many ranks told each thing."""

    stop: int = 0
    save_is_due: int = 0
    is_saving: int = 0
    snapshot_is_due: int = 0
    is_copying: int = 0


class ResumableRun:
    """One engine's use of its `auto_dir`. Every rank makes each call."""

    def __init__(
        self,
        sharded: ShardedModel,
        optimizer: ShardedOptimizer,
        checkpointer: Checkpointer,
        components: Callable[[], Components],
        batch_size: Callable[[], int],
    ) -> None:
        """It resumes from the newest intact state, if there is one."""
        self._sharded, self._optimizer, self._checkpointer = sharded, optimizer, checkpointer
        self._components, self._batch_size = components, batch_size
        self._settings = settings = sharded.policy.config.checkpoint
        self._coordinator = coordinator = sharded.transport.coordinator
        # A branch outlives the process group, which many scripts destroy before they end.
        self._at_the_end = coordinator.for_thread()
        self._at_the_end.set_alarm(coordinator.for_thread().raise_if_broken)
        assert settings.auto_dir is not None
        self.root = settings.auto_dir.resolve()
        divide = SaveFolder.on_each_host if settings.use_node_local_storage else SaveFolder.shared
        self._folder = divide(self.root, coordinator)

        self._saves = Interval.of_saves(settings)
        self._save_is_unmeasured = False
        self._late_update: PendingOutcome | None = None
        self._has_stepped = self._has_unsaved_steps = False
        self._started_from: list[str] = []
        """The generations of the checkpoints that the script loaded before the run's first step."""
        self._scheduler, self._shapes = components().lr_scheduler, _shapes(sharded.module)
        self._steps_of_others: dict[int, PendingOutcome | None] | None = None
        self._resumed = self._resume()

        send_votes(optimizer, self._votes)
        self._signals = _runs[0]._signals if _runs else StopSignals(_abandon_all)
        _runs.append(self)
        # Unlike atexit, this also runs in a process that multiprocessing has forked. And it runs
        # late, when this rank has told the others that it will make no more collectives.
        self._at_exit = Finalize(None, self._finish_at_exit, exitpriority=0)

    def after_step(self, step: int) -> None:
        """Save if it is time to. If any rank was told to stop, save and raise `SystemExit`."""
        if not self._has_stepped:
            self._warn_of_unsaved_scheduler()
        self._has_stepped = self._has_unsaved_steps = True
        self._check_other_engines()
        update = self._optimizer.last_step
        assert update is not None
        votes = self._count_votes(update)
        saves = self._saves.ends_at(step) or (votes.save_is_due and not votes.is_saving)
        if not (votes.stop or saves):
            return
        self._late_update = None  # its votes were cast before what is done now
        if _Votes(*update.settle().votes).stop:
            self._stop()
        self._save(self._coordinator, in_background=True)

    def load(self, root: Path, tag: str | None, options: LoadOptions) -> _Loaded:
        """The script's own `load_checkpoint`, unless it would only undo what has been resumed."""
        resumed, generation = None if self._has_stepped else self._resumed, None
        is_own = self._coordinator.broadcast(tag is None and root.resolve() == self.root)
        if resumed and is_own:
            return str(resumed.folder), resumed.client_state
        with suppress(DamageError):  # the load will tell of it
            if not self._has_stepped and (reader := find_checkpoint(root, tag, self._coordinator)):
                generation, ranks = reader.manifest.generation, reader.manifest.ranks
                if resumed and generation in self._started_from:
                    self._say(f"{reader.folder} is not loaded again: this run started from it.")
                    own = ranks[self._coordinator.rank * (len(ranks) == self._coordinator.size)]
                    with failing_together(self._coordinator):
                        client_state = Decoder(reader, options.allow_pickle).value(own.client)
                    return str(reader.folder), client_state
        loaded = self._checkpointer.load(self._components(), root, tag, options)
        if loaded[0] is not None:
            self._has_unsaved_steps = False
            if resumed:
                self._say(f"WARNING: load_checkpoint has replaced {resumed.name} with {loaded[0]}.")
                self._resumed = None
            elif generation:
                self._started_from.append(generation)
        return loaded

    def close(self) -> None:
        """Save the last steps. If a signal has come since the last of them, raise `SystemExit`."""
        if self._finish(sys.exc_info()[1]):
            raise SystemExit(SAVED_STATUS)
        if not _runs:
            self._signals.close()

    # ---- Resuming --------------------------------------------------------------------------------

    def _resume(self) -> resuming.Resumed | None:
        coordinator = self._coordinator
        resumed = resuming.resume(
            self.root,
            resuming.checkpoints_in(self.root, coordinator),
            lambda reader: self._checkpointer.restore(self._components(), reader, _EVERYTHING),
            coordinator,
        )
        with failing_together(coordinator):
            _make_writable_folder(self.root)
        if resumed:
            self._say(f"Resuming at step {self._step()}, from {resumed.name}.")
            self._read_notes(resumed.client_state.get(_NOTES, {}))
        return resumed

    def _notes(self) -> dict[str, Any]:
        notes = {
            "train_batch_size": self._batch_size(),
            "started_from": self._started_from,
            "save_cost": self._saves.cost,
        }
        return {_NOTES: notes}

    def _read_notes(self, notes: dict[str, Any]) -> None:
        self._started_from = notes.get("started_from", [])
        self._saves.cost = notes.get("save_cost")
        self._saves.begin()
        if (before := notes.get("train_batch_size")) not in (None, self._batch_size()):
            warn(
                f"This run's train_batch_size was {before}, and is now {self._batch_size()}. To "
                "keep it on any number of ranks, set it, and leave gradient_accumulation_steps out."
            )

    # ---- Deciding --------------------------------------------------------------------------------

    def _votes(self) -> _Votes:
        saver, keeps_time = self._checkpointer.background, self._coordinator.rank == 0
        if self._save_is_unmeasured and not saver.is_running:
            self._save_is_unmeasured = False
            if self._sharded.policy.device_is_host:  # the write took its time from training
                self._saves.cost = (self._saves.cost or 0) + saver.processor_seconds
        return _Votes(
            stop=self._signals.received is not None,
            save_is_due=keeps_time and self._saves.has_run_out(),
            is_saving=saver.is_running,
        )

    def _count_votes(self, update: PendingOutcome) -> _Votes:
        """Where the host runs ahead of the device, they are those of the step before."""
        counted: PendingOutcome | None = update
        if update.is_late:
            counted, self._late_update = self._late_update, update
        return _Votes(*counted.settle().votes) if counted else _Votes()

    # ---- Saving ----------------------------------------------------------------------------------

    def _save(self, coordinator: Coordinator, in_background: bool) -> str:
        """Returns the checkpoint's folder."""
        checkpointer, folder = self._checkpointer, self._folder
        background.join_all()
        checkpointer.wait()
        began = time.monotonic()
        draft, ranges = checkpointer.capture(
            self._components(), self._notes(), folder.ranks, coordinator
        )
        tag, kept = f"{TAG_PREFIX}{self._step()}", self._settings.keep_last or _KEPT
        writer = Writer(folder, tag, draft, ranges, coordinator, True, kept, TAG_PREFIX)
        if in_background:
            checkpointer.background.start(writer)
            self._saves.cost, self._save_is_unmeasured = time.monotonic() - began, True
        else:
            writer.run()
        self._saves.begin()
        self._has_unsaved_steps = False
        return str(writer.folder)

    def _stop(self) -> None:
        signals = self._coordinator.exchange(self._signals.received)
        rank, name = next((rank, name) for rank, name in enumerate(signals) if name)
        self._say(f"Rank {rank} got {name}, so the job saves step {self._step()} and stops.")
        folder = self._save(self._coordinator, in_background=False)
        self._finish(None)
        self._say(f"Saved {folder}. Start the job again to resume.")
        raise SystemExit(SAVED_STATUS)

    # ---- Ending ----------------------------------------------------------------------------------

    def _finish(self, error: BaseException | None) -> bool:
        """Save the last steps, unless an error ends the run. Whether a rank was told to stop."""
        if self not in _runs:
            return False
        _runs.remove(self)
        self._at_exit.cancel()
        send_votes(self._optimizer, tuple)
        ranks = self._at_the_end
        if _is_failure(error):
            ranks.abstain()
            return False
        self._checkpointer.wait()
        if not self._has_unsaved_steps:
            return False
        if obstacle := self._obstacle_to_last_save():
            self._say(f"WARNING: the run's last steps are not saved in {self.root}: {obstacle}")
            return False
        self._save(ranks, in_background=False)
        return any(ranks.exchange(self._signals.received))

    def _obstacle_to_last_save(self) -> str | None:
        ranks = self._at_the_end
        try:
            if not ranks.vote_for(PATIENCE_AT_THE_END):
                return f"another rank has failed, or did not end within {PATIENCE_AT_THE_END:g} s."
        except CommunicationError as error:
            return str(error)
        if any(ranks.exchange(_shapes(self._sharded.module) != self._shapes)):
            return "the model has other parameters now. Call engine.destroy() before you change it."
        return None

    def _finish_at_exit(self) -> None:
        try:
            self._finish(fatal_error() or sys.exc_info()[1])
        except (Exception, KeyboardInterrupt) as error:
            cause = error if isinstance(error, AnyzeroError) else repr(error)
            background.exit_with_error(f"The run's last steps could not be saved. {cause}")

    # ---- What a run cannot save ------------------------------------------------------------------

    def _warn_of_unsaved_scheduler(self) -> None:
        is_scheduled = any("initial_lr" in group for group in self._optimizer.param_groups)
        if self._components().lr_scheduler is not self._scheduler or (
            is_scheduled and self._scheduler is None
        ):
            warn(
                "checkpoint.auto_dir does not restore a scheduler that initialize was not given, "
                "so a resumed run would begin its schedule again. Pass it as lr_scheduler=."
            )

    def _check_other_engines(self) -> None:
        """Two that take turns would each be saved at a step of its own, and resume out of step."""
        others = {id(o): o.last_step for o in all_optimizers() if o is not self._optimizer}
        earlier, self._steps_of_others = self._steps_of_others, others
        if earlier is None:
            return
        stepped = {key for key, last_step in others.items() if last_step is not earlier.get(key)}
        advice = "Save them together with save_checkpoint, each in a folder of its own."
        if any(id(run._optimizer) in stepped for run in _runs):
            raise ConfigError(
                "Two engines with a checkpoint.auto_dir take turns to step, and would resume from "
                f"different points of the run. {advice}"
            )
        if stepped:
            warn(f"Another engine trains too, which checkpoint.auto_dir does not save. {advice}")

    def _step(self) -> int:
        self._optimizer.finish_last_step()
        return self._components().train_state.global_steps

    def _say(self, text: str) -> None:
        if self._coordinator.rank == 0:
            log_line(printable(text))


def check_start(root: Path, model: nn.Module) -> None:
    """For `initialize`, before it changes the model. Each rank may call it alone."""
    for packages, trainer in _TRAINERS.items():
        if is_called_from(packages):
            raise ConfigError(
                f"checkpoint.auto_dir cannot be used with {trainer}. It counts steps and reads "
                "data by itself, and would begin both again with the resumed weights."
            )
    if any(run.root == root.resolve() and run not in _runs_of(model) for run in _runs):
        raise ConfigError(
            f"Another engine of this program has {root} as its checkpoint.auto_dir. Give each "
            "engine its own, or destroy that one first."
        )


def close_runs_of(model: nn.Module) -> None:
    """Before another engine takes the model over."""
    for run in _runs_of(model):
        run.close()


def _runs_of(model: nn.Module) -> list[ResumableRun]:
    owners = {owner.model for p in model.parameters() if (owner := sharded_param_of(p))}
    return [run for run in _runs if run._sharded in owners]


def _shapes(model: nn.Module) -> dict[str, object]:
    """A restart builds the model as `initialize` got it, and could load no other."""
    return {plain_name(name): shape_of(parameter) for name, parameter in model.named_parameters()}


def _is_failure(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return bool(error.code)
    return error is not None and not isinstance(error, StopIteration)  # the data's end


def _abandon_all() -> None:
    """At a second SIGTERM."""


def _make_writable_folder(root: Path) -> None:
    """Now, and not an hour into the run."""
    try:
        durable.make_folder(root)
        if not os.access(root, os.W_OK | os.X_OK):
            raise PermissionError("This user may not write there.")
    except OSError as error:
        raise CheckpointError(f"checkpoint.auto_dir cannot be {root}. {error}") from error


os.register_at_fork(after_in_child=_runs.clear)
