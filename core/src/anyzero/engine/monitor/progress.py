"""What an engine tells `anyzero launch`: how far it has come, and how long its own work takes."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from anyzero import _launcher_link
from anyzero.comm.pulse import TIMED_STEPS, note_progress
from anyzero.config import Config
from anyzero.config.batch import allows_ranks
from anyzero.zero.transport import Transport

_STEPS_BETWEEN_TIMINGS = 7  # a prime, so that it does not keep meeting a script's logs or saves


def offer_other_rank_counts(config: Config, ranks: int) -> None:
    """If the config is about to refuse this many ranks, tell an elastic job which it would take."""
    most = os.environ.get(_launcher_link.MOST_RANKS_VARIABLE)
    if most and not allows_ranks(config, ranks):
        counts = range(1, int(most) + 1)
        _launcher_link.tell("rank_counts", [n for n in counts if allows_ranks(config, n)])


class _Timing(NamedTuple):
    """One step, by the device's clock."""

    step: int
    start: Any
    waited: Callable[[], float]
    end: Any = None


class Progress:
    """The launcher's view of one engine. Under any other launcher it does nothing.

    If the launcher watches the ranks, one step in a few is timed. The times are read some steps
    later, when the device has long passed them, so the host never waits.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._is_launched = _launcher_link.own_folder() is not None
        self._times_steps = _launcher_link.is_watched() and transport.mesh.size > 1
        self._timing: _Timing | None = None
        self._clock = ExitStack()
        self._work: list[tuple[int, tuple[float, float]]] = []

    note_phase = staticmethod(note_progress)

    def note_step(self, step: int) -> None:
        """After the update that brought the count to `step`."""
        if self._is_launched:
            _launcher_link.tell("step", step)
        if not self._times_steps:
            return
        if self._timing and self._timing.end is None:
            self._clock.close()
            self._timing = self._timing._replace(end=self._transport.waits.now())
        elif step % _STEPS_BETWEEN_TIMINGS == 0:
            if self._timing:
                self._report(self._timing)
            waited = self._clock.enter_context(self._transport.waits.running())
            self._timing = _Timing(step + 1, self._transport.waits.now(), waited)

    def close(self) -> None:
        self._clock.close()

    def _report(self, timing: _Timing) -> None:
        timing.end.synchronize()
        whole = timing.start.elapsed_time(timing.end) / 1000
        own = max(0.0, whole - timing.waited() / 1000)
        # One more than is needed, since the launcher may see another rank's a little earlier.
        self._work = [*self._work[-TIMED_STEPS:], (timing.step, (own, whole))]
        _launcher_link.tell("work", dict(self._work))
