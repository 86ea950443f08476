"""A trial, from inside one of the job's ranks. `import anyzero` begins it."""

import atexit
import faulthandler
import os
import re
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from anyzero._imports import when_imported
from anyzero.errors import ConfigError
from anyzero.tools.tune import clients
from anyzero.tools.tune.candidates import Candidate, changed
from anyzero.tools.tune.file_guard import FileGuard
from anyzero.tools.tune.messages import VARIABLE, Measurement, Message, Order

if TYPE_CHECKING:
    from anyzero.engine.engine import Engine
    from anyzero.engine.trials import Job

_WRITERS = ("tensorboard", "csv_monitor", "wandb", "comet", "flops_profiler")
_LONGEST_ERROR = 1000
_NEWS_SECONDS = 0.5


def begin() -> None:
    """It imports no torch, since launchers import anyzero too."""
    order = Order.model_validate_json(os.environ[VARIABLE])
    run = _TunedJob(order) if order.folder is None else _Trial(order, Path(order.folder))
    name = "anyzero.engine.trials"
    when_imported(name, lambda: setattr(sys.modules[name], "current", run))


class _TunedJob:
    """A run in which the config that trains gets the order's changes."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._written: dict[str, Any] | None = None
        """The config as the user wrote it."""
        self._is_tuned = False
        """Whether the engine that is being made is the one that trains."""
        clients.change_configs(self._change_for_client)

    def configure(self, document: dict[str, Any], has_optimizer: bool) -> dict[str, Any]:
        client = clients.calling_client()
        self._is_tuned = client != "trl" and (has_optimizer or bool(document.get("optimizer")))
        if self._is_tuned and client and self._written is None:
            raise ConfigError(
                "Accelerate read its config before the tuner could change it. Keep the PYTHONPATH "
                "that the tuner sets, or put `import anyzero` at the top of the script."
            )
        if client or not self._is_tuned:
            return document
        self._written = document
        return changed(document, self._order.changes)

    def inspect(self, job: "Job") -> None: ...

    def watch(self, engine: "Engine") -> None: ...

    def _change_for_client(self, document: dict[str, Any]) -> dict[str, Any]:
        if self._written is None:  # it fills in the "auto" values next
            self._written = deepcopy(document)
        return changed(document, self._order.changes)


class _Trial(_TunedJob):
    """A run that saves nothing, and ends when it has timed a few steps."""

    def __init__(self, order: Order, folder: Path) -> None:
        super().__init__(order)
        self._folder, self._guard = folder, FileGuard(str(folder))
        self._rank, self._has_begun, self._trains = 0, False, False
        self._steps = order.steps or (0, 0)
        self._step_ends: list[Any] = []
        """An event on the device for each step that has changed the weights."""
        self._activations = self._micro_batches = 0
        self._told_at = 0.0
        clients.silence()

    def configure(self, document: dict[str, Any], has_optimizer: bool) -> dict[str, Any]:
        if not self._has_begun:
            self._has_begun = True
            self._take_over_process()
        document = super().configure(document, has_optimizer)
        given = document.get("checkpoint") or {}
        if not isinstance(given, Mapping):  # `initialize` will say so
            return document
        checkpoint = {
            # A script that loads a checkpoint by itself may need this.
            "use_node_local_storage": given.get("use_node_local_storage"),
            # It decides which loader the job has. Nothing is saved there.
            "auto_dir": tempfile.mkdtemp(prefix="anyzero-") if given.get("auto_dir") else None,
        }
        return changed(document, dict.fromkeys(_WRITERS) | {"checkpoint": checkpoint})

    def inspect(self, job: "Job") -> None:
        if not self._is_tuned:
            return
        if self._trains:
            raise ConfigError("The script trains two engines, and `anyzero tune` can tune one.")
        self._trains, self._coordinator = True, job.coordinator
        if self._order.steps is None:
            from anyzero.tools.tune.survey import survey_of, timed_steps

            self._steps = timed_steps(job.config.autotuning)
            assert self._written is not None
            if survey := survey_of(job, self._written, self._folder, self._order.nvme_path):
                self._tell(Message(survey=survey))
        self._tell(Message(running=Candidate.of(job.config, job.batch_sizes)))

    def watch(self, engine: "Engine") -> None:
        def save_checkpoint(save_dir: Any, tag: object = None, *_: Any, **__: Any) -> bool:
            name = f"global_step{engine.global_steps}" if tag is None else str(tag)
            return clients.only_make_folder(Path(save_dir, name))

        skipped = dict.fromkeys(["save_16bit_model", "save_fp16_model"], clients.only_make_folder)
        vars(engine).update(skipped, save_checkpoint=save_checkpoint, _resume=lambda: None)
        if not self._is_tuned:
            return
        self._accelerator = engine._sharded.transport.accelerator
        self._watch_first_forward(engine)
        update, phase = engine._update, engine._phase

        def phase_and_tell(name: str) -> Any:
            # A step of many micro-batches may take minutes, and has not hung.
            if name == "backward" and time.monotonic() - self._told_at > _NEWS_SECONDS:
                self._tell(Message())
            return phase(name)

        def update_and_count(*args: Any) -> Any:
            self._count_micro_batches(engine)
            pending = update(*args)
            # A step that overflows is skipped, and so is quicker than the job's will be.
            if not engine.fp16_enabled() or pending.settle().applied:
                self._end_step()
            return pending

        vars(engine).update(_update=update_and_count, _phase=phase_and_tell)

    def _take_over_process(self) -> None:
        import torch

        self._rank, process, show_error = torch.distributed.get_rank(), os.getpid(), sys.excepthook

        def on_error(kind: type[BaseException], error: BaseException, trace: Any) -> None:
            show_error(kind, error, trace)
            self._fail(f"{kind.__name__}: {error}")

        def on_exit() -> None:
            if os.getpid() == process:
                self._fail(f"The script ended after {len(self._step_ends)} step(s).")

        sys.excepthook = on_error
        atexit.register(on_exit)
        with suppress(OSError, ValueError):  # so that the log of a trial that hangs says where
            faulthandler.register(signal.SIGTERM, chain=True)
        self._guard.start()
        clients.skip_saves()

    def _watch_first_forward(self, engine: "Engine") -> None:
        import torch

        from anyzero.tools.plan.meta_results import tensors_in

        def before(module: Any, args: Any, kwargs: Any) -> None:
            if torch.is_grad_enabled():
                inputs = tensors_in([_values_of(each) for each in (*args, *kwargs.values())])
                shapes = (list(tensor.shape) for tensor in inputs if tensor.dim())
                self._tell(Message(input_shape=next(shapes, None)))
                self._activations = -self._accelerator.memory_allocated()

        def after(*_: Any) -> None:
            if self._activations < 0:
                self._activations = max(0, self._activations + self._accelerator.memory_allocated())
                remove()

        def remove() -> None:
            for hook in hooks:
                hook.remove()

        hooks = [
            engine.module.register_forward_pre_hook(before, with_kwargs=True),
            engine.module.register_forward_hook(after),
        ]
        self._stop_watching = remove

    def _count_micro_batches(self, engine: "Engine") -> None:
        self._stop_watching()  # a pipeline's first stages never come to the end of the forward
        self._micro_batches = max(self._micro_batches, engine._accumulation.backward_passes)

    def _end_step(self) -> None:
        """Events keep the time, so that the host can run ahead of the device as it will later."""
        self._step_ends.append(self._accelerator.Event(enable_timing=True))
        self._step_ends[-1].record()
        self._tell(Message(steps=len(self._step_ends)))
        if len(self._step_ends) == self._steps[1]:
            self._finish()

    def _finish(self) -> NoReturn:
        self._accelerator.synchronize()
        ends = self._step_ends[self._steps[0] - 2 :]
        seconds = [start.elapsed_time(end) / 1e3 for start, end in pairwise(ends)]
        own = {
            "seconds": statistics.median(seconds),
            "peak": self._peak(),
            "activations": max(0, self._activations),
            "micro_batches": self._micro_batches,
        }
        self._guard.remove_created()
        of_ranks = self._coordinator.exchange(own)
        self._guard.remove_created()  # the folders that had other ranks' files
        highest = {name: max(each[name] for each in of_ranks) for name in own}
        self._tell(Message(measurement=Measurement(step_seconds=seconds, **highest)))
        with suppress(Exception):  # the first rank to leave may take the store with it
            self._coordinator.exchange(None)
            sys.stdout.flush()
        os._exit(0)  # past the script's `finally` blocks, which may save

    def _peak(self) -> int:
        peak: int = self._accelerator.max_memory_allocated()
        return peak - _shared_with_others() if self._accelerator.device_type == "cpu" else peak

    def _tell(self, message: Message) -> None:
        self._told_at = time.monotonic()
        if self._rank == 0:
            message.send(self._folder, self._rank)

    def _fail(self, error: str) -> None:
        self._guard.remove_created()
        Message(error=error[:_LONGEST_ERROR]).send(self._folder, self._rank)


def _shared_with_others() -> int:
    """The bytes by which resident memory overcounts: it has all of each page that ranks share."""
    with suppress(OSError, KeyError):  # only Linux tells
        text = "".join(Path("/proc/self", name).read_text() for name in ("status", "smaps_rollup"))
        kibibytes = dict(re.findall(r"(\w+):\s+(\d+) kB", text))
        return (int(kibibytes["RssShmem"]) - int(kibibytes["Pss_Shmem"])) << 10
    return 0


def _values_of(batch: Any) -> Any:
    return list(batch.values()) if hasattr(batch, "keys") else batch
