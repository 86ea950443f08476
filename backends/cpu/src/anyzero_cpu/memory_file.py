"""Files in memory that the ranks of a host pass to each other.

They are memfds: they have no name to leave behind, and `/dev/shm`'s size does not bind them.
"""

import os
import secrets
from pathlib import Path
from typing import NamedTuple

from anyzero_cpu import native

UNAVAILABLE = (OSError, ImportError, AttributeError, RuntimeError)
"""What is raised where they cannot be had, as without the compiled module or outside Linux."""


class Invitation(NamedTuple):
    """What another rank needs to open a file. It holds while the file's maker keeps `fd` open."""

    pid: int = 0
    fd: int = 0
    token: int = 0


def create(label: str, nbytes: int) -> Invitation:
    """It has no memory yet. Claim that with `posix_fallocate`, or a shortage is a SIGBUS."""
    token = secrets.randbits(63)
    fd = native.load().memfd_create(f"{label}-{token:x}")
    try:
        os.ftruncate(fd, nbytes)
    except OSError:
        os.close(fd)
        raise
    return Invitation(os.getpid(), fd, token)


def accept(invitation: Invitation) -> int:
    # On another host, or in another container, this path is absent or is some other process's.
    path = Path(f"/proc/{invitation.pid}/fd/{invitation.fd}")
    if f"-{invitation.token:x} " not in str(path.readlink()):
        raise FileNotFoundError(path)
    return os.open(path, os.O_RDWR)
