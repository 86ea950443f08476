"""A line now and then about a long operation. Lines suit a job's log as well as a terminal."""

import time

from rich.filesize import decimal

from anyzero._text import log_line, printable

FIRST_SECONDS, LATER_SECONDS = 2.0, 10.0
_BYTES_BETWEEN_LOOKS = 1 << 14  # at the clock, which costs more than a small tensor does


class Progress:
    """A count of the bytes that an operation has handled, which is printed if it takes long."""

    def __init__(self, activity: str, total_bytes: int, shown: bool = True) -> None:
        self._activity, self._total, self._shown = printable(activity), total_bytes, shown
        self._done = self._next_look = 0
        self._due = time.monotonic() + FIRST_SECONDS

    def advance(self, byte_count: int) -> None:
        self._done += byte_count
        if self._done < self._next_look:
            return
        self._next_look = self._done + _BYTES_BETWEEN_LOOKS
        if self._shown and time.monotonic() >= self._due:
            self._due = time.monotonic() + LATER_SECONDS
            share = min(1, self._done / max(1, self._total))
            log_line(f"{self._activity}: {share:.0%} of {decimal(self._total)}")
