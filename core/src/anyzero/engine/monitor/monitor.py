"""What the engine tells of its progress. Only rank 0 reports, and nothing here is collective."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from time import perf_counter

import torch
from torch import nn

from anyzero import comm
from anyzero.engine.monitor.log import logger, make_visible
from anyzero.engine.monitor.phase_timer import PhaseTimer
from anyzero.engine.monitor.progress import Progress
from anyzero.engine.monitor.writers import Writers
from anyzero.parallel.experts.load import loads_in
from anyzero.zero.model import ShardedModel

_NOTHING = nullcontext()


@dataclass(frozen=True)
class StepReport:
    """The engine's figures after one update."""

    steps: int
    samples: int
    skipped_steps: int
    learning_rates: list[float]
    norm: float
    loss_scale: float


class Pace:
    """How fast the steps come, by the host's clock. The first two only warm up."""

    def __init__(self) -> None:
        self._steps, self._start, self._end = -2, 0.0, 0.0

    def note_step(self) -> None:
        self._steps, self._end = self._steps + 1, perf_counter()
        if not self._steps:
            self._start = self._end

    def steps_per_second(self) -> float | None:
        return self._steps / (self._end - self._start) if self._steps > 0 else None


class Monitor:
    """What prints an engine's progress, times it and writes it out, as the config asks."""

    def __init__(self, module: nn.Module, sharded: ShardedModel) -> None:
        config, transport = sharded.policy.config, sharded.transport
        calls = config.comms_logger
        if calls.enabled:  # a config that is silent leaves what the script chose
            comm.configure(**calls.model_dump(include=set(type(calls).model_fields)))
        reports = transport.mesh.rank == 0
        interval = config.steps_per_print or math.inf
        self._interval = math.ceil(interval) if reports and interval < math.inf else 0
        self._breakdown = reports and config.wall_clock_breakdown
        self._scales_loss = config.fp16.enabled
        self._accelerator, self._timer = transport.accelerator, PhaseTimer(transport)
        self.writers = Writers(config) if reports else None
        self.pace = Pace()
        self.progress = Progress(transport)
        self._profiler = None
        if reports and config.flops_profiler.enabled:
            from anyzero.engine.monitor.flops import Profiler

            self._profiler = Profiler(module, config.flops_profiler)
        if self._interval or self._breakdown or self._profiler:
            make_visible()
        self._expert_loads = loads_in(module)
        self._losses: list[torch.Tensor] = []
        self._whole_losses = 0
        self._last_printed: tuple[float, int] | None = None

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Around each forward, backward and step. Evaluation is no part of a step."""
        self.progress.note_phase()
        measures = self._breakdown or self._profiler
        if name != "step" and not (measures and (name == "backward" or torch.is_grad_enabled())):
            return _NOTHING
        return self._measuring(name)

    def note_loss(self, loss: torch.Tensor, is_divided: bool = False) -> None:
        """One micro-batch's loss, unscaled. The caller may have divided it among micro-batches."""
        if self._interval or self.writers:
            self._losses.append(loss.detach().float().mean())
            self._whole_losses += not is_divided

    def reports(self, steps: int) -> bool:
        """Whether `note_step` reads the figures of the update that brings the count to `steps`."""
        prints = self._interval and steps % self._interval == 0
        return bool(prints or self.writers or self._breakdown or self._profiler)

    def pass_over_step(self) -> None:
        """In place of `note_step`, after an update that is not reported."""
        self.pace.note_step()
        self._losses, self._whole_losses = [], 0
        self._take_expert_figures()

    def note_step(self, report: StepReport) -> None:
        """After each update, applied or skipped."""
        self.pace.note_step()
        prints = self._interval and report.steps % self._interval == 0
        figures = self._figures(report) if prints or self.writers else {}
        self._losses, self._whole_losses = [], 0
        of_experts = self._take_expert_figures()
        if prints:
            self._print(report, figures | _worst_of(of_experts))
        for layer, own in of_experts.items():
            figures |= {f"expert_{name}/{layer}": value for name, value in own.items()}
        if self._breakdown or self._profiler:
            times = self._timer.take()
            if self._breakdown:
                figures |= times.events()
                if prints or not self._interval:
                    message = "step %d | ms (of which waiting for collectives) | %s"
                    logger.info(message, report.steps, times.describe())
            if self._profiler:
                self._profiler.note_step(report.steps, sum(times.spent.values()))
        if self.writers:
            events = {f"Train/Samples/{name}": value for name, value in figures.items()}
            self.writers.write(events, report.samples)

    def close(self) -> None:
        """The engine is being destroyed."""
        self.progress.close()
        if self.writers:
            self.writers.close()

    @contextmanager
    def _measuring(self, name: str) -> Iterator[None]:
        with ExitStack() as stack:
            if name == "step":
                self._accelerator.range_push("anyzero: step")
                stack.callback(self._accelerator.range_pop)
            if self._breakdown or (self._profiler and self._profiler.is_timing):
                stack.enter_context(self._timer.timing(name))
            if self._profiler and self._profiler.is_counting and name != "step":
                stack.enter_context(self._profiler.counting(name))
            yield

    def _figures(self, report: StepReport) -> dict[str, float]:
        figures = {}
        if self._losses:  # a plain loss.backward() tells us of none
            total = torch.stack(self._losses).sum().item()
            figures["train_loss"] = total / (self._whole_losses or 1)
        if report.learning_rates:  # some optimizers have none
            figures["lr"] = report.learning_rates[0]
        figures["grad_norm"] = report.norm
        if self._scales_loss:
            figures["loss_scale"] = report.loss_scale
        return figures

    def _take_expert_figures(self) -> dict[str, dict[str, float]]:
        return {layer: load.take() for layer, load in self._expert_loads.items()}

    def _print(self, report: StepReport, figures: dict[str, float]) -> None:
        now = perf_counter()
        parts = [
            f"step {report.steps}",
            *(f"{name} {value:.5g}" for name, value in figures.items()),
        ]
        parts.append(f"skipped {report.skipped_steps}")
        if self._last_printed:
            then, samples = self._last_printed
            parts.append(f"{max(0, report.samples - samples) / (now - then):.1f} samples/s")
        self._last_printed = now, report.samples
        logger.info("%s", " | ".join(parts))


def _worst_of(layers: dict[str, dict[str, float]]) -> dict[str, float]:
    """A line of progress has room for only the highest of each figure."""
    worst: dict[str, float] = {}
    for figures in layers.values():
        for name, value in figures.items():
            worst[f"expert_{name}"] = max(value, worst.get(f"expert_{name}", value))
    return worst
