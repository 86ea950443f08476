"""Where a step's time goes."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter

from anyzero.zero.transport import Transport

PHASES = ("forward", "backward", "step")


@dataclass
class Times:
    """Milliseconds by phase. The device's waits for collectives are part of what was spent."""

    spent: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    waited: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def events(self) -> dict[str, float]:
        found = {phase: self.spent[phase] for phase in PHASES} | {
            "backward_inner": self.spent["backward"] - self.waited["backward"],
            "backward_allreduce": self.waited["backward"],
            "collectives": sum(self.waited.values()),
        }
        return {f"elapsed_time_ms_{name}": value for name, value in found.items()}

    def describe(self) -> str:
        return " | ".join(
            f"{phase} {self.spent[phase]:.2f} ({self.waited[phase]:.2f})" for phase in PHASES
        )


class PhaseTimer:
    """What times forward, backward and step, with the device idle before and after each."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._times = Times()

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        accelerator = self._transport.accelerator
        accelerator.synchronize()
        start = perf_counter()
        with self._transport.waits.running() as waited:
            yield
        accelerator.synchronize()
        self._times.spent[phase] += 1000 * (perf_counter() - start)
        self._times.waited[phase] += waited()

    def take(self) -> Times:
        times, self._times = self._times, Times()
        return times
