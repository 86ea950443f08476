"""What a worker tells `anyzero launch`, through a few small files in a folder of its own.

Under any other launcher, or none, every function here does nothing.
"""

import fcntl
import json
import os
import signal
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal

SAVED_STATUS = os.EX_TEMPFAIL
"""The exit status of a worker that was told to stop, and has saved."""

ECHO_SECONDS = 0.5
"""SIGTERMs this close are one: a scheduler signals every process, and a launcher passes it on."""

JOB_ID_VARIABLE = "ANYZERO_JOB_ID"
JOB_FOLDER_VARIABLE = "ANYZERO_JOB_FOLDER"
WORKER_FOLDER_VARIABLE = "ANYZERO_WORKER_FOLDER"
WATCH_VARIABLE = "ANYZERO_WATCH_RANKS"
MOST_RANKS_VARIABLE = "ANYZERO_MOST_RANKS"  # set only in an elastic job

STACK_SIGNAL = signal.SIGURG
"""It makes a watched worker write its stacks to `STACK_FILE`. Any other process ignores it."""
STACK_FILE = "stack"

Topic = Literal["pid", "saves", "step", "error", "pulse", "excused", "work", "rank_counts"]

_PAGE = 4096


def job_folder() -> Path | None:
    """A folder in this host's memory, which lasts through restarts and ends with the launcher."""
    return Path(name) if (name := os.environ.get(JOB_FOLDER_VARIABLE)) else None


def is_watched() -> bool:
    """Whether the launcher looks for ranks that hang, or are slow."""
    return bool(os.environ.get(WATCH_VARIABLE)) and own_folder() is not None


def announce_saving() -> None:
    """From now on, SIGUSR1 makes this process save, and exit with `SAVED_STATUS`."""
    tell("saves", True)


def tell(topic: Topic, value: Any) -> None:
    """Replace what the launcher knows on that topic. The value is anything that JSON can hold."""
    if (folder := own_folder()) is not None:
        with suppress(OSError):
            _write(_descriptor(folder / topic), value)


def read(folder: Path, topic: Topic) -> Any:
    """For the launcher: what a worker last told, or `None` if nothing whole is there."""
    try:
        return json.loads((folder / topic).read_bytes().partition(b"\n")[0])
    except (OSError, ValueError):
        return None


@cache
def own_folder() -> Path | None:
    """A worker's children inherit the variable, so the folder goes to the first that locks it."""
    if not (name := os.environ.get(WORKER_FOLDER_VARIABLE)):
        return None
    folder = Path(name)
    try:
        fcntl.lockf(_descriptor(folder / "pid"), fcntl.LOCK_EX | fcntl.LOCK_NB)
        for earlier in ("saves", "error", "pulse", "excused"):  # a shell may run several programs
            _write(_descriptor(folder / earlier), None)
        _write(_descriptor(folder / "pid"), os.getpid())
    except OSError:
        return None
    return folder


@cache
def _descriptor(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)


def _write(descriptor: int, value: Any) -> None:
    """In place, so that it still works once snapshots have filled the file system."""
    os.pwrite(descriptor, f"{json.dumps(value)}\n".encode().ljust(_PAGE), 0)


os.register_at_fork(after_in_child=own_folder.cache_clear)
