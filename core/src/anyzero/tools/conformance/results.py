"""What a run found, as objects, as text and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from enum import Enum
from typing import Any

from anyzero._text import printable


class Status(str, Enum):
    """How a check ended."""

    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Timing:
    """Median seconds for one call, beside those of what it is measured against."""

    seconds: float
    baseline: str
    baseline_seconds: float
    elements: int

    def __str__(self) -> str:
        return (
            f"{self.seconds * 1e3:.3g} ms for {self.elements:,} elements; "
            f"{self.baseline} takes {self.baseline_seconds * 1e3:.3g} ms"
        )


@dataclass(frozen=True)
class Result:
    """What one check found."""

    name: str
    status: Status

    detail: str = ""
    """What went wrong, why the check was skipped, or what it covered."""

    member: str | None = None
    """For a failure, the accelerator member, collective or op builder at fault."""

    trace: str = ""
    """For a failure, the traceback or the last output of the rank."""

    timing: Timing | None = None
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        return self.status is Status.PASSED

    @property
    def failed(self) -> bool:
        return self.status is Status.FAILED

    @property
    def skipped(self) -> bool:
        return self.status is Status.SKIPPED

    @property
    def message(self) -> str:
        """The member at fault and the detail, safe to print on a terminal."""
        return printable(f"{self.member}: {self.detail}" if self.member else self.detail)

    def __str__(self) -> str:
        return f"{self.name} {self.status.value}" + (f": {self.message}" if self.message else "")


@dataclass(frozen=True)
class Results:
    """One `Result` for each check, in the order that they ran."""

    backend: str | None
    """`None` if none was named and none could be selected."""

    ranks: int
    checks: tuple[Result, ...]

    @property
    def passed(self) -> bool:
        """Whether no check failed."""
        return not self.failures

    @property
    def failures(self) -> list[Result]:
        return [result for result in self if result.failed]

    def counts(self) -> dict[str, int]:
        return {status.value: sum(result.status is status for result in self) for status in Status}

    def summary(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in self.counts().items())
        ranks = f" on {self.ranks} rank{'s' * (self.ranks > 1)}" if self.ranks else ""
        return printable(f"{self.backend or 'No backend'}{ranks}: {counts}")

    def to_dict(self) -> dict[str, Any]:
        """What `anyzero conformance --json` prints."""
        return {
            "backend": self.backend,
            "ranks": self.ranks,
            "passed": self.passed,
            "counts": self.counts(),
            "checks": [asdict(result) | {"status": result.status.value} for result in self],
        }

    def __iter__(self) -> Iterator[Result]:
        return iter(self.checks)

    def __len__(self) -> int:
        return len(self.checks)

    def __bool__(self) -> bool:
        return self.passed  # or `assert run()` would hold for any backend

    def __getitem__(self, name: str) -> Result:
        return {result.name: result for result in self}[name]

    def __str__(self) -> str:
        skips = [result for result in self if result.skipped]
        return "\n".join([self.summary(), *(f"  {result}" for result in self.failures + skips)])
