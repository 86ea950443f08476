"""How long ranks wait for each other."""

from datetime import timedelta

_timeout = timedelta(minutes=30)


def collective_timeout() -> timedelta:
    """How long a collective waits for a peer that is alive."""
    return _timeout


def set_collective_timeout(timeout: timedelta) -> None:
    global _timeout
    _timeout = timeout
