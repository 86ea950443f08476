"""The logger that a run's progress goes to."""

import logging

from anyzero._text import log_line

logger = logging.getLogger("anyzero")


class _UntilConfigured(logging.Handler):
    """Prints for a program that has no handlers, and falls silent once it has one."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not (logger.propagate and logging.root.handlers):
            log_line(f"[anyzero] {record.getMessage()}")


def make_visible() -> None:
    """Show what the user has switched on, unless they have set the logger's level."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        logger.addHandler(_UntilConfigured())
