"""Time for timeouts, which must not run out because the job was suspended."""

import time

_LONGEST_GAP_SECONDS = 1.0


class Stopwatch:
    """The time for which this process has been running, for a wait that reads it often.

    A long gap between two readings means that the process was suspended, and counts for little.
    A scheduler may have suspended the whole job, and then no rank is late.
    """

    def __init__(self) -> None:
        self._seconds, self._last_reading = 0.0, time.monotonic()

    def seconds(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._last_reading, _LONGEST_GAP_SECONDS)
        self._last_reading = now
        return self._seconds
