"""The checks that a backend must pass. They run in child processes, so this imports no torch."""

from anyzero.tools.conformance.results import Result, Results, Status, Timing
from anyzero.tools.conformance.runner import run

__all__ = ["Result", "Results", "Status", "Timing", "run"]
