"""How writers share a folder without harming each other.

Each save or export has a *generation*, which is in the names of its unfinished files. It holds a
lock file from its start to its end, so a lock file that nobody holds marks one that was cut off.
"""

import fcntl
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from anyzero.checkpoint.format import durable
from anyzero.checkpoint.format.manifest import new_generation
from anyzero.errors import CheckpointError
from anyzero.hal.host import this_host

ABANDONED_SECONDS = 3600
"""Where its lock proves nothing, a writer has ended once its files are this old."""
TURN_SECONDS = 60

_OURS = re.compile(
    r"anyzero-([0-9a-f]{16})-(?:lock|pruned-[0-9a-f]{16}|rank\d+-[\w.-]+\.(?:tmp|safetensors))"
)
_ATTEMPTS = 20


def file_prefix(generation: str, rank: int = 0) -> str:
    return f"anyzero-{generation}-rank{rank}"


def lock_path(folder: Path, generation: str) -> Path:
    return folder / f"anyzero-{generation}-lock"


def files_by_generation(folder: Path) -> dict[str, list[Path]]:
    found = defaultdict(list)
    with suppress(FileNotFoundError, NotADirectoryError):
        for path in folder.iterdir():
            if match := _OURS.fullmatch(path.name):
                found[match[1]].append(path)
    return dict(found)


@contextmanager
def lock(folder: Path, generation: str) -> Iterator[None]:
    """Make the folder, and keep others from taking this generation's files there for leftovers."""
    for attempt in range(1, _ATTEMPTS + 1):
        with ExitStack() as held:
            try:
                _make_lock(folder, generation, held)
            except (FileNotFoundError, FileExistsError):
                if attempt == _ATTEMPTS:
                    raise
                continue  # a neighbour removed the empty folder, or the file before it was locked
            yield
            return


def _make_lock(folder: Path, generation: str, held: ExitStack) -> None:
    """The file gets its name only once it is locked, so nobody sees this writer as ended."""
    durable.make_folder(folder)
    unnamed = lock_path(folder, new_generation())
    file = held.enter_context(unnamed.open("wb"))
    held.callback(_unlock, file)
    with suppress(OSError):  # not every file system has locks
        fcntl.flock(file, fcntl.LOCK_EX)
    file.write(_host())
    file.flush()
    durable.rename(unnamed, lock_path(folder, generation))


def is_running(folder: Path, generation: str, files: Sequence[Path]) -> bool:
    """Whether the writer of these files may still be at work."""
    try:
        with lock_path(folder, generation).open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            except OSError:  # this file system has no locks
                return _is_any_recent(files)
            # A file system may keep each host's locks to that host.
            return not _host().startswith(file.read(1024)) and _is_any_recent(files)
    except FileNotFoundError:
        return False


@contextmanager
def turn(folder: Path) -> Iterator[None]:
    """One writer at a time, for a change that takes more than one rename."""
    path, deadline = folder / "anyzero-turn", time.monotonic() + TURN_SECONDS
    while True:
        with path.open("ab") as file:
            if _has_locked(file, path):
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                    _unlock(file)
                return
        if time.monotonic() > deadline:
            raise CheckpointError(
                f"Another process has held {path} for {TURN_SECONDS} s, so nothing was written. "
                "End that process, or write to another folder."
            )
        time.sleep(0.01)


def _has_locked(file: BinaryIO, path: Path) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(file.fileno()), path.stat())  # its last holder removes it
    except (BlockingIOError, FileNotFoundError):
        return False
    except OSError:  # this file system has no locks
        return True


def _unlock(file: BinaryIO) -> None:
    with suppress(OSError):  # closing is not enough if a data loader has forked meanwhile
        fcntl.flock(file, fcntl.LOCK_UN)


def _is_any_recent(files: Sequence[Path]) -> bool:
    try:
        return any(time.time() - path.stat().st_mtime < ABANDONED_SECONDS for path in files)
    except FileNotFoundError:  # somebody is at work on them
        return True


def _host() -> bytes:
    return f"{this_host().machine}\n".encode()
