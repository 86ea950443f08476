"""Find which ranks of a group are on one host, and open a channel between them."""

import os
import zlib
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from anyzero.hal.collectives import Collectives, Group, collective_timeout
from anyzero.hal.host import this_host
from anyzero_cpu import host, memory_file, native
from anyzero_cpu.memory_file import UNAVAILABLE, Invitation
from anyzero_cpu.shared_memory import Neighbours

_SPIN_SECONDS = 300e-6  # about as long as a peer takes over one piece of a message


class Placement(NamedTuple):
    """Where a group's ranks are."""

    hosts: tuple[int, ...]
    """For each rank, a number that stands for its host."""
    neighbours: Neighbours | None
    """`None` on every rank, unless each host has as many consecutive ranks, and all can share."""


def find_placement(group: Group, network: Collectives, wants_shared_memory: bool) -> Placement:
    """Every rank of the group must ask."""

    def exchange(*numbers: int) -> list[list[int]]:
        rows = torch.empty(
            dist.get_world_size(group), len(numbers), dtype=torch.int64, device="cpu"
        )
        network.all_gather(rows, rows.new_tensor(numbers), group).wait()
        return rows.tolist()

    hosts = tuple(identity for (identity,) in exchange(host_identity()))
    size, *other_sizes = {len(list(ranks)) for _, ranks in groupby(hosts)}
    if other_sizes or size == 1 < len(hosts):
        return Placement(hosts, None)
    # A group of one sends nothing. Its channel only saves copies, as it would between hosts.
    wants_shared_memory |= len(hosts) == 1 < dist.get_world_size()
    local_rank = dist.get_rank(group) % size
    first, channel, invitation = dist.get_rank(group) - local_rank, None, Invitation()
    with suppress(*UNAVAILABLE):
        if wants_shared_memory and local_rank == 0:
            invitation = memory_file.create("anyzero", native.load().Channel.file_bytes(size))
            channel = _join(invitation.fd, local_rank, size, first)
    invitation = Invitation(*exchange(*invitation)[first])
    with suppress(*UNAVAILABLE):
        if wants_shared_memory and local_rank > 0:
            channel = _join(memory_file.accept(invitation), local_rank, size, first)
    if [False] in exchange(channel is not None):
        return Placement(hosts, None)
    return Placement(hosts, Neighbours(channel, local_rank, size, size == len(hosts)))


def host_identity() -> int:
    """A number that is the same for processes that can see each other. It is a first guess."""
    return zlib.crc32(this_host().processes.encode())


def _join(fd: int, local_rank: int, size: int, first: int) -> Any:
    """The channel takes `fd` over."""
    try:
        os.posix_fallocate(fd, 0, os.fstat(fd).st_size)
    except OSError:
        os.close(fd)
        raise
    spin = _SPIN_SECONDS if max(size, host.local_ranks()) <= host.allowed_cores() else 0.0
    timeout = collective_timeout().total_seconds()
    return native.load().Channel(native.kernels(), fd, local_rank, size, first, spin, timeout)
