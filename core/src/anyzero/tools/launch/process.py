"""The launcher's own process: what it prints, and the signals that stop it."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from anyzero._text import printable


def say(message: str) -> None:
    """Print a line that stands out among the workers' output."""
    with suppress(OSError):  # the terminal may be gone, and the workers must still be stopped
        sys.stderr.write(f"anyzero launch: {printable(message)}\n")
        sys.stderr.flush()


class Interrupted(BaseException):
    """A signal that stops the job, as an exception."""

    def __init__(self, number: int) -> None:
        self.status = 128 + number


def _interrupt(number: int, frame: object) -> None:
    raise Interrupted(number)


@contextmanager
def interruptible() -> Iterator[None]:
    """Turn the signals into `Interrupted`. A job under `nohup` still ignores a hang-up."""
    with keeping_handlers() as before:
        for number, handler in before.items():
            if (number, handler) != (signal.SIGHUP, signal.SIG_IGN):
                signal.signal(number, _interrupt)
        yield


@contextmanager
def keeping_handlers() -> Iterator[dict[signal.Signals, Any]]:
    numbers = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
    before = {number: signal.getsignal(number) for number in numbers}
    try:
        yield before
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
