"""The private names, torch's and one of Python's, that the process group's set-up relies on."""

import concurrent.futures.thread  # noqa: F401 - its hook, which joins its threads, must come after ours
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any


def timeouts_of(group: Any) -> list[timedelta]:
    """Those of the group's libraries. Not every vendor's tells."""
    found = []
    for device in getattr(group, "_device_types", ()):
        with suppress(AttributeError, RuntimeError):
            found.append(group._get_backend(device).options._timeout)
    return found


def before_threads_are_joined(hook: Callable[[], None]) -> None:
    """At exit Python joins its threads before it runs `atexit`, and one of them may be stuck."""
    threading._register_atexit(hook)  # type: ignore[attr-defined]
