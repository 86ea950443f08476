"""Measure a folder's disk with the op that offload uses.

Each rank has one file, which has no name. So it can replace none of the folder's, and it is gone
when the process ends, however that happens.
"""

import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from time import perf_counter

import torch

from anyzero.errors import AnyzeroError, ConfigError
from anyzero.hal.accelerator import get_host_accelerator
from anyzero.hal.accelerator.interface import builder_for
from anyzero.hal.ops import AsyncIOBuilder
from anyzero.hal.ops.files import IOHandle, OpenFile
from anyzero.mesh.coordinator import Coordinator
from anyzero.tools.plan.machine import show_size
from anyzero.tools.plan.measured import DiskRate

REQUEST_SIZES = (128 << 10, 1 << 20, 4 << 20, 16 << 20)
DEPTHS = (1, 4)

_PAGE = 4096
_MOST_OF_FREE_SPACE = 0.5  # a job that is saving there must not find the disk full


def check_folder(folder: Path, nbytes: int) -> None:
    if not folder.is_dir():
        raise ConfigError(f"--folder is {folder}, which is not a folder. Name one that exists.")
    if nbytes > _MOST_OF_FREE_SPACE * (free := shutil.disk_usage(folder).free):
        raise ConfigError(
            f"{folder} has {show_size(free)} free, and {show_size(nbytes)} would take over half "
            "of that. Give a smaller --file-size."
        )


def disk_rates(
    folder: Path, nbytes: int, coordinator: Coordinator, neighbours: int
) -> Iterator[DiskRate]:
    """This host has that many ranks, which write and read `nbytes` between them. Collective."""
    op, own = builder_for(get_host_accelerator(), AsyncIOBuilder).load(), nbytes // neighbours
    sizes = [size for size in REQUEST_SIZES if size <= min(coordinator.exchange(own))]
    with coordinator.failing_together(lambda failures, _: AnyzeroError(failures[0].message)):
        if not sizes:
            raise ConfigError(f"--file-size leaves a rank under {show_size(REQUEST_SIZES[0])}.")
        file = op.open_temporary(folder)
        file.reserve(own)

    def rate(start: Callable[..., IOHandle], buffers: list[torch.Tensor]) -> float:
        count = own // buffers[0].nbytes
        coordinator.run(partial(_leave_cache, file))
        rates = coordinator.run(lambda: _transfer(start, file, buffers, count) * neighbours)
        return float(min(rates))

    with file:
        for size, depth in product(sizes, DEPTHS):
            written = _random_pages(size)
            read = [_random_pages(size) for _ in range(depth)]
            write_rate, read_rate = rate(op.write, [written] * depth), rate(op.read, read)
            if not all(coordinator.exchange(torch.equal(read[0], written))):
                raise AnyzeroError(f"{folder} gave back other bytes than were written to it.")
            yield DiskRate(request_bytes=size, depth=depth, write=write_rate, read=read_rate)


def _transfer(
    start: Callable[..., IOHandle], file: OpenFile, buffers: list[torch.Tensor], count: int
) -> float:
    """The bytes in a second, with one request in flight for each buffer."""
    began, size, in_flight = perf_counter(), buffers[0].nbytes, deque[IOHandle]()
    for index in range(count):
        if len(in_flight) == len(buffers):
            in_flight.popleft().wait()
        in_flight.append(start(buffers[index % len(buffers)], file, index * size))
    for handle in in_flight:
        handle.wait()
    os.fsync(file.fileno())  # a write counts once it is on the disk
    return count * size / (perf_counter() - began)


def _leave_cache(file: OpenFile) -> None:
    """For a file system that has no direct I/O."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _random_pages(nbytes: int) -> torch.Tensor:
    """Aligned, as direct I/O needs. Random, since a disk may compress zeros."""
    spare = torch.randint(256, (nbytes + _PAGE,), dtype=torch.uint8, device="cpu")
    return spare[-spare.data_ptr() % _PAGE :][:nbytes]
