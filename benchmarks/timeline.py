"""Record where a rank's time goes, by timing the engine's own methods as they nest."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple
from unittest.mock import patch

from anyzero.engine.engine import Engine
from anyzero.hal.ops import NormOp, StepOp
from anyzero.parallel.pipeline.schedules.schedule import Action
from anyzero.zero.backward import Backward
from anyzero.zero.gather.call_wrapper import CallWrapper
from anyzero.zero.gather.gatherer import Gatherer
from anyzero.zero.params.flat import Flat
from anyzero.zero.params.gathered import GatheredFlat
from anyzero.zero.params.mapped import MappedFlat
from anyzero.zero.params.resident import ResidentFlat
from anyzero.zero.reduce.gradient import FlatGradient
from anyzero.zero.reduce.reducer import Reducer
from anyzero.zero.transport import Transport

Methods = dict[str, list[tuple[type, str]]]

METHODS: Methods = {
    "compute": [(Engine, "forward backward")],
    "gather": [
        (Flat, "wait_for_gather"),
        (ResidentFlat, "gather_updates"),
        (GatheredFlat, "start_gather _begin_gather"),
        (MappedFlat, "start_gather commit_edits"),
    ],
    "reduce": [(FlatGradient, "add start_reducing finish_reducing")],
    "optimizer": [(NormOp, "__call__"), (StepOp, "__call__")],
    "agreement": [(Transport, "ask agree")],
    "python": [
        (Engine, "step"),
        (CallWrapper, "_enter _leave _unwind"),
        (Gatherer, "_enter_backward"),
        (Backward, "survey finish"),
        (Reducer, "take"),
    ],
}
"""A method's time counts for its category, less that of the others that it calls."""


class Span(NamedTuple):
    name: str
    category: str
    start: float
    seconds: float
    own_seconds: float
    """Without those of the spans inside it."""
    action: Action | None
    """The action of a pipeline that the method was given."""


class Timeline:
    def __init__(self, methods: Methods = METHODS) -> None:
        self.spans: list[Span] = []
        self._methods = methods
        self._seconds_inside: list[float] = []
        """For each span that is open."""
        self._totals = Counter[str]()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Build the engine inside it, since the engine keeps some of its bound methods."""
        with ExitStack() as patches:
            for category, owners in self._methods.items():
                for owner, names in owners:
                    for name in names.split():
                        timed = self._timed(getattr(owner, name), category)
                        patches.enter_context(patch.object(owner, name, timed))
            yield

    def take_milliseconds(self) -> dict[str, float]:
        """For each category, since the last call."""
        totals, self._totals = self._totals, Counter[str]()
        return {category: 1e3 * totals[category] for category in self._methods}

    def _timed(self, method: Callable[..., Any], category: str) -> Callable[..., Any]:
        @wraps(method)
        def timed(*args: Any, **kwargs: Any) -> Any:
            self._seconds_inside.append(0.0)
            start = perf_counter()
            try:
                return method(*args, **kwargs)
            finally:
                seconds: Any = perf_counter() - start
                own = seconds - self._seconds_inside.pop()
                action = next((each for each in args if isinstance(each, Action)), None)
                self.spans.append(Span(method.__qualname__, category, start, seconds, own, action))
                self._totals[category] += own
                if self._seconds_inside:
                    self._seconds_inside[-1] += seconds

        return timed


def write_trace(ranks: Sequence[Sequence[Span]], path: Path) -> None:
    """In the Trace Event Format, which Perfetto opens. Ranks on one host share a clock."""
    events: list[dict[str, Any]] = []
    for rank, spans in enumerate(ranks):
        track = {"pid": rank + 1, "tid": rank + 1}
        events.append({"ph": "M", "name": "process_name", "args": {"name": f"rank {rank}"}} | track)
        events += (
            {"ph": "X", "name": name, "cat": category, "ts": 1e6 * start, "dur": 1e6 * seconds}
            | track
            for name, category, start, seconds, *_ in spans
        )
    path.write_text(json.dumps({"traceEvents": events}))
