"""A run that resumes by itself, saves now and then, and saves and exits when it is told to stop."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from torch import nn

from anyzero._launcher_link import SAVED_STATUS, job_folder
from anyzero._text import log_line, printable
from anyzero.checkpoint.auto import checks, resuming
from anyzero.checkpoint.auto.finish_line import FinishLine
from anyzero.checkpoint.auto.resuming import TAG_PREFIX
from anyzero.checkpoint.auto.schedule import Schedule
from anyzero.checkpoint.auto.signals import StopSignals
from anyzero.checkpoint.auto.snapshots.keeper import Snapshots
from anyzero.checkpoint.checkpointer import Checkpointer
from anyzero.checkpoint.failures import failing_together
from anyzero.checkpoint.format import durable
from anyzero.checkpoint.format.manifest import DamageError
from anyzero.checkpoint.format.values import Decoder
from anyzero.checkpoint.load.loader import LoadOptions, find_checkpoint
from anyzero.checkpoint.save import background
from anyzero.checkpoint.save.writer import SaveFolder, Writer
from anyzero.checkpoint.state.components import Components
from anyzero.comm.exiting import fatal_error, is_effect
from anyzero.errors import AnyzeroError, CheckpointError, ConfigError, warn
from anyzero.mesh.coordinator import Coordinator
from anyzero.optim.optimizer import ShardedOptimizer, send_votes
from anyzero.zero.model import ShardedModel
from anyzero.zero.sharded_param import sharded_param_of

_KEPT = 2
_NOTES = "auto_dir"
"""The key of the client state under which a run leaves notes for the one that resumes it."""
_EVERYTHING = LoadOptions(True, True, True, True, allow_pickle=False, custom_load_fn=None)

_Loaded = tuple[str, dict[str, Any]] | tuple[None, None]
_runs: list["ResumableRun"] = []
"""Those that have yet to finish. It keeps their engines alive, for the save of the last steps."""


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
        assert settings.auto_dir is not None
        self.root = settings.auto_dir.resolve()
        divide = SaveFolder.on_each_host if settings.use_node_local_storage else SaveFolder.shared
        self._folder = divide(self.root, coordinator)

        self._snapshots = Snapshots(self.root, coordinator) if settings.snapshots else None
        self._schedule = Schedule(sharded, checkpointer.background, self._snapshots)
        self._has_stepped = self._has_unsaved_steps = False
        self._started_from: list[str] = []
        """The generations of the checkpoints that the script loaded before the run's first step."""
        self._checks = checks.ScriptChecks(sharded.module, optimizer, components().lr_scheduler)
        self._until_first_step = ExitStack()
        try:
            self._resumed = self._resume()
        except BaseException:
            if self._snapshots:
                self._snapshots.close()
            raise

        send_votes(optimizer, lambda: self._schedule.votes(self._signals.received is not None))
        self._finish_line = FinishLine(coordinator)
        self._signals: StopSignals = _runs[0]._signals if _runs else StopSignals(_give_up_snapshots)
        _runs.append(self)
        # Unlike atexit, this also runs in a process that multiprocessing has forked. And it runs
        # late, when this rank has told the others that it will make no more collectives.
        self._at_exit = Finalize(None, self._finish_at_exit, exitpriority=0)

    def after_step(self, step: int) -> None:
        """Do what is due. If any rank was told to stop, save and raise `SystemExit`."""
        if not self._has_stepped:
            self._until_first_step.close()
            self._checks.check_scheduler(self._components().lr_scheduler)
        self._has_stepped = self._has_unsaved_steps = True
        self._checks.check_other_engines([run._optimizer for run in _runs])
        update = self._optimizer.last_step
        assert update is not None
        due = self._schedule.due_after(step, update)
        if due.stop:
            self._stop()
        if due.save:
            self._save(self._coordinator, in_background=True)
        if due.snapshot:
            self._take_snapshot()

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
        self._until_first_step.close()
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
        coordinator, snapshots = self._coordinator, self._snapshots
        candidates = resuming.checkpoints_in(self.root, coordinator)
        candidates += snapshots.candidates() if snapshots else []
        resumed = resuming.resume(
            self.root,
            candidates,
            lambda reader: self._checkpointer.restore(self._components(), reader, _EVERYTHING),
            coordinator,
        )
        with failing_together(coordinator):
            _make_writable_folder(self.root)
        if snapshots:
            snapshots.begin(resumed.folder if resumed else None)
        if resumed:
            self._say(f"Resuming at step {self._step()}, from {resumed.name}.")
            self._has_unsaved_steps = resumed.is_snapshot
            self._read_notes(resumed.client_state.get(_NOTES, {}))
            add_hook: Any = self._sharded.module.register_load_state_dict_post_hook
            self._until_first_step.enter_context(add_hook(checks.warn_of_replaced_weights))
        return resumed

    def _notes(self, is_for_snapshot: bool = False) -> dict[str, Any]:
        notes = {"train_batch_size": self._batch_size(), "started_from": self._started_from}
        return {_NOTES: notes | self._schedule.notes(is_for_snapshot)}

    def _read_notes(self, notes: dict[str, Any]) -> None:
        self._started_from = notes.get("started_from", [])
        self._schedule.read_notes(notes)
        if (before := notes.get("train_batch_size")) not in (None, self._batch_size()):
            warn(
                f"This run's train_batch_size was {before}, and is now {self._batch_size()}. To "
                "keep it on any number of ranks, set it, and leave gradient_accumulation_steps out."
            )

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
            self._schedule.between_saves.note_wait(time.monotonic() - began)
        else:
            writer.run()
        self._has_unsaved_steps = False
        return str(writer.folder)

    def _take_snapshot(self) -> None:
        assert self._snapshots is not None
        self._snapshots.wait()
        began, coordinator = time.monotonic(), self._coordinator
        notes, everyone = self._notes(is_for_snapshot=True), range(coordinator.size)
        draft, ranges = self._checkpointer.capture(self._components(), notes, everyone, coordinator)
        allocating = self._snapshots.take(draft, ranges)
        self._schedule.between_snapshots.note_wait(time.monotonic() - began - allocating)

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
        self._finish_line.arrive()
        self._at_exit.cancel()
        self._until_first_step.close()
        send_votes(self._optimizer, tuple)
        is_saved = False
        try:
            if _is_failure(error):
                self._finish_line.call_off()
                return False
            self._checkpointer.wait()
            if self._snapshots:
                with suppress(CheckpointError):  # it is about to be removed
                    self._snapshots.wait()
            if not self._has_unsaved_steps:
                is_saved = True
                return False
            if obstacle := self._obstacle_to_last_save():
                self._say(f"WARNING: the run's last steps are not saved in {self.root}: {obstacle}")
                return False
            self._save(self._finish_line.ranks, in_background=False)
            is_saved = True
            return any(self._finish_line.ranks.exchange(self._signals.received))
        finally:
            _runs.remove(self)
            if snapshots := self._snapshots:
                if is_saved or not (_launcher_may_restart() or self._has_lost_a_rank(error)):
                    snapshots.remove()
                snapshots.close()

    def _has_lost_a_rank(self, error: BaseException | None) -> bool:
        """Snapshots are there for that, so they stay for whoever starts the job again."""
        return (error is not None and is_effect(error)) or self._finish_line.has_a_rank_died()

    def _obstacle_to_last_save(self) -> str | None:
        if not self._finish_line.do_all_come():
            return "another rank has failed, or has not come to its end."
        if any(self._finish_line.ranks.exchange(self._checks.has_model_changed())):
            return "the model has other parameters now. Call engine.destroy() before you change it."
        return None

    def _finish_at_exit(self) -> None:
        try:
            self._finish(fatal_error() or sys.exc_info()[1])
        except (Exception, KeyboardInterrupt) as error:
            cause = error if isinstance(error, AnyzeroError) else repr(error)
            background.exit_with_error(f"The run's last steps could not be saved. {cause}")

    # ---- Internals -------------------------------------------------------------------------------

    def _step(self) -> int:
        self._optimizer.finish_last_step()
        return self._components().train_state.global_steps

    def _say(self, text: str) -> None:
        if self._coordinator.rank == 0:
            log_line(printable(text))


def check_start(root: Path, model: nn.Module) -> None:
    """For `initialize`, before it changes the model. Each rank may call it alone."""
    checks.refuse_trainers()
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


def _is_failure(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return bool(error.code)
    return error is not None and not isinstance(error, StopIteration)  # the data's end


def _launcher_may_restart() -> bool:
    """`anyzero launch` removes the snapshots itself once it gives up. torchrun does not."""
    made, allowed = (os.environ.get(f"TORCHELASTIC_{n}") for n in ("RESTART_COUNT", "MAX_RESTARTS"))
    return job_folder() is not None or made != allowed


def _give_up_snapshots() -> None:
    """At a second SIGTERM."""
    for run in _runs if job_folder() is None else []:
        if run._snapshots:
            run._snapshots.remove()


def _make_writable_folder(root: Path) -> None:
    """Now, and not an hour into the run."""
    try:
        durable.make_folder(root)
        if not os.access(root, os.W_OK | os.X_OK):
            raise PermissionError("This user may not write there.")
    except OSError as error:
        raise CheckpointError(f"checkpoint.auto_dir cannot be {root}. {error}") from error


os.register_at_fork(after_in_child=_runs.clear)
