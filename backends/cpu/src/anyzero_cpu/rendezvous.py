"""Put a group's ranks on one piece of shared memory, if every one of them can get to it."""

import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from anyzero.comm import Collectives, Group, Reduction, collective_timeout
from anyzero_cpu import host, native

_SPIN_SECONDS = 300e-6  # about as long as a peer takes over one piece of a message
_UNAVAILABLE = (OSError, ImportError, AttributeError, RuntimeError)


def open_channel(group: Group, network: Collectives, wanted: bool) -> Any:
    """A native channel on every rank of the group, or `None` on every rank.

    The memory is a memfd: it has no name to leave behind, and `/dev/shm`'s size does not bind it.
    """
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    channel = None
    invitation = torch.zeros(3, dtype=torch.int64, device="cpu")
    if wanted and rank == 0:
        with suppress(*_UNAVAILABLE):
            token = secrets.randbits(63)
            fd = _create(native.load().Channel.file_bytes(ranks), token)
            channel = _join(fd, rank, ranks)
            invitation = invitation.new_tensor([os.getpid(), fd, token])
    network.broadcast(invitation, 0, group).wait()
    if wanted and rank > 0:
        with suppress(*_UNAVAILABLE):
            channel = _join(_open(*invitation.tolist()), rank, ranks)
    everyone_joined = invitation.new_tensor([channel is not None])
    network.all_reduce(everyone_joined, group, Reduction.MIN).wait()
    return channel if everyone_joined else None


def _name(token: int) -> str:
    return f"anyzero-{token:x}"


def _create(nbytes: int, token: int) -> int:
    fd: int = native.load().memfd_create(_name(token))
    try:
        os.posix_fallocate(fd, 0, nbytes)  # a shortage shows here, not later as a SIGBUS
    except OSError:
        os.close(fd)
        raise
    return fd


def _open(pid: int, fd: int, token: int) -> int:
    # On another host, or in another container, this path is absent or is some other process's.
    path = Path(f"/proc/{pid}/fd/{fd}")
    if _name(token) not in str(path.readlink()):
        raise FileNotFoundError(path)
    return os.open(path, os.O_RDWR)


def _join(fd: int, rank: int, ranks: int) -> Any:
    spin = _SPIN_SECONDS if ranks <= host.allowed_cores() else 0.0
    timeout = collective_timeout().total_seconds()
    return native.load().Channel(native.kernels(), fd, rank, ranks, spin, timeout)
