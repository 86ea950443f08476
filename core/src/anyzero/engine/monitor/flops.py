"""Count one step's floating-point operations with torch's counter, and report them."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from anyzero.config.monitor_schema import FlopsProfiler
from anyzero.engine.monitor._torch_private import uncounted_attention
from anyzero.engine.monitor.log import logger
from anyzero.zero.owners import shape_of


class _Row(NamedTuple):
    """One module's line in the profile."""

    name: str
    depth: int
    parameters: int
    flops: int


class Profiler:
    """What counts the floating-point operations of one step, and reports them.

    Counting slows a step down, so the speed is measured on the step after the counted one.
    """

    def __init__(self, model: nn.Module, settings: FlopsProfiler) -> None:
        self._model, self._settings = model, settings
        self._steps_to_go = settings.profile_step
        self._by_phase, self._forward_by_module = Counter[str](), Counter[str]()

    @property
    def is_counting(self) -> bool:
        return self._steps_to_go == 0

    @property
    def is_timing(self) -> bool:
        return self._steps_to_go == -1

    @contextmanager
    def counting(self, phase: str) -> Iterator[None]:
        with new_counter() as counter:
            yield
        self._by_phase[phase] += counter.get_total_flops()
        if phase == "forward":
            for name, by_operator in counter.get_flop_counts().items():
                self._forward_by_module[name] += sum(by_operator.values())

    def note_step(self, step: int, milliseconds: float) -> None:
        if self.is_counting:
            self._emit("\n".join(self._report(step)), "w")
        elif self.is_timing and milliseconds:
            speed = _with_unit(1000 * self._by_phase.total() / milliseconds)
            self._emit(f"Step {step} took {milliseconds:.2f} ms, which is {speed}/s per rank.", "a")
        self._steps_to_go -= 1

    def _report(self, step: int) -> Iterator[str]:
        settings = self._settings
        yield f"Floating-point operations of step {step}, on rank 0"
        yield f"  parameters  {parameters_in(self._model):,}"
        for phase in ("forward", "backward"):
            yield f"  {phase:<10}  {self._by_phase[phase]:,} ({_with_unit(self._by_phase[phase])})"
        yield from describe_modules(
            self._model,
            self._forward_by_module,
            self._by_phase["forward"],
            settings.module_depth,
            settings.top_modules,
            settings.detailed,
        )

    def _emit(self, text: str, mode: str) -> None:
        if path := self._settings.output_file:
            try:
                with path.open(mode, encoding="utf-8") as file:
                    print(text, file=file)
                return
            except OSError as error:
                logger.warning("flops_profiler.output_file cannot be written: %s", error)
        logger.info("%s", text)


def new_counter() -> FlopCounterMode:
    return FlopCounterMode(display=False, custom_mapping=uncounted_attention())


def parameters_in(module: nn.Module) -> int:
    return sum(shape_of(parameter).numel() for parameter in module.parameters())


def describe_modules(
    model: nn.Module,
    flops: Mapping[str, int],
    total: int,
    max_depth: int,
    top_modules: int,
    detailed: bool,
) -> Iterator[str]:
    """The costliest modules, and a line for each. `flops` is by the names that torch gives them."""
    rows = _rows(model, type(model).__name__, 0, flops)
    rows = [row for row in rows if not 0 <= max_depth < row.depth]
    for depth in sorted({row.depth for row in rows} - {0}):
        level = sorted((row for row in rows if row.depth == depth), key=lambda row: -row.flops)
        if top := [f"{row.name} ({_with_unit(row.flops)})" for row in level[:top_modules]]:
            yield f"  costliest at depth {depth}: {', '.join(top)}"
    if detailed:
        width = max(len(row.name) for row in rows)
        yield f"  {'module':<{width}}  {'parameters':>15}  {'forward':>23}   share"
        for name, _, parameters, own in rows:
            yield f"  {name:<{width}}  {parameters:>15,}  {own:>23,}  {own / (total or 1):>6.1%}"


def _rows(module: nn.Module, name: str, depth: int, flops: Mapping[str, int]) -> list[_Row]:
    """The module's row, then those of all inside it."""
    inner = [_rows(child, f"{name}.{n}", depth + 1, flops) for n, child in module.named_children()]
    # A container such as a ModuleList is never called, so torch has no count for it.
    own = flops.get(name) or sum(rows[0].flops for rows in inner)
    return [_Row(name, depth, parameters_in(module), own), *(row for rows in inner for row in rows)]


def _with_unit(flops: float) -> str:
    power = min(int(math.log10(max(flops, 1))) // 3, 5)
    return f"{flops / 1000**power:.2f} {' kMGTP'[power].strip()}FLOP"
