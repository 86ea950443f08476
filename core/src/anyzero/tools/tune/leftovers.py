"""The files and folders that a trial creates, and their removal.

A rank removes its own as it ends, but one that is killed cannot. What it leaves may look like a
checkpoint, so it also lists each path in the trial's folder, for the tuner to remove.
"""

import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from anyzero.hal.host import this_host

_CACHES = re.compile(
    r"/(__pycache__|torchinductor[^/]*|torch_extensions|\.triton|\.cache/(huggingface|torch))(/|$)"
)
"""What is created in these stays, so that the next trial need not compile or fetch it again."""

_unlink, _rmdir = os.unlink, os.rmdir  # before the guard replaces them


def list_in(folder: Path) -> Path:
    """This host's. On another, the same path may name one of the job's files."""
    return folder / f"created on {quote(this_host().machine, safe='')}"


def add_to(listing: Path, path: str) -> None:
    with suppress(OSError), listing.open("ab") as file:  # this host may not have the folder
        file.write(os.fsencode(path) + b"\0")


def remove_listed(listing: Path) -> None:
    with suppress(FileNotFoundError):
        remove(map(os.fsdecode, listing.read_bytes().split(b"\0")[:-1]))


def remove(paths: Iterable[str]) -> None:
    """A folder stays if it has anything else in it."""
    for path in sorted(paths, reverse=True):
        if not _CACHES.search(path):
            with suppress(OSError):
                (_rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else _unlink)(path)
