"""The launcher's own process: what it prints, and the signals that stop it."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from anyzero._launcher_link import ECHO_SECONDS
from anyzero._text import printable

NOTICES = (signal.SIGTERM, signal.SIGUSR1)


def say(message: str) -> None:
    """Print a line that stands out among the workers' output."""
    with suppress(OSError):  # the terminal may be gone, and the workers must still be stopped
        sys.stderr.write(f"anyzero launch: {printable(message)}\n")
        sys.stderr.flush()


class Signals:
    """The signals that have told the launcher to stop. Its loops look here, and end in good order.

    SIGTERM and SIGUSR1 are a *notice*, which leaves the workers time to save.
    """

    def __init__(self) -> None:
        self.received: list[int] = []
        self._echo_ends = 0.0

    def receive(self, number: int, frame: object = None) -> None:
        if number == signal.SIGTERM:
            if (now := time.monotonic()) < self._echo_ends:
                return
            self._echo_ends = now + ECHO_SECONDS
        self.received.append(number)

    @property
    def first(self) -> int:
        """0 if there has been none."""
        return self.received[0] if self.received else 0

    @property
    def are_notice(self) -> bool:
        return bool(self.received) and all(number in NOTICES for number in self.received)

    @property
    def are_urgent(self) -> bool:
        """After a second SIGTERM, or Ctrl-C on top of any signal, nothing is waited for."""
        return self.received.count(signal.SIGTERM) > 1 or signal.SIGINT in self.received[1:]

    @property
    def status(self) -> int:
        """The launcher's, if no worker gives it one."""
        return 128 + (self.received[-1] if self.are_urgent else self.first)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """A job under `nohup` still ignores a hang-up."""
        with keeping_handlers() as before:
            for number, handler in before.items():
                if (number, handler) != (signal.SIGHUP, signal.SIG_IGN):
                    signal.signal(number, self.receive)
            yield


@contextmanager
def keeping_handlers() -> Iterator[dict[signal.Signals, Any]]:
    numbers = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, *NOTICES)
    before = {number: signal.getsignal(number) for number in numbers}
    try:
        yield before
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
