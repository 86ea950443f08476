"""A rank's weights and optimizer state in a safetensors file that is mapped into its memory.

Training waits only for one copy into the mapping, which on a device is pinned. The checksums come
later, on a thread.
"""

import fcntl
import mmap
import os
import weakref
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import torch

from anyzero.checkpoint.format import tensor_file
from anyzero.checkpoint.format.manifest import CHUNK_BYTES, checksum
from anyzero.checkpoint.format.ranges import TensorRange
from anyzero.hal.accelerator import Accelerator

_COPY_BYTES = 64 << 20


class Layout:
    """Where each range lies in the file."""

    def __init__(self, ranges: Sequence[TensorRange]) -> None:
        held = {each.tensor: each for each in ranges if each.byte_count}
        entries = tensor_file.in_file_order(
            {
                n: tensor_file.StreamedTensor(r.dtype, [r.stop - r.start], ())
                for n, r in held.items()
            }
        )
        self.header, ordered = tensor_file.header_of(entries), [held[name] for name in entries]
        *offsets, self.size = accumulate((r.byte_count for r in ordered), initial=len(self.header))
        self.places = list(zip(ordered, offsets, strict=True))


class StateFile:
    """The mapping. It lasts while the file is renamed from one snapshot to a later one."""

    @torch.inference_mode(False)
    def __init__(self, path: Path, size: int, accelerator: Accelerator) -> None:
        """If the file exists, its pages are used again."""
        with _open_alone(path) as file:
            file.truncate(size)
            # A write to a mapping that finds no room would be a bus error.
            os.posix_fallocate(file.fileno(), 0, size)
            pages = mmap.mmap(file.fileno(), size, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.memory, self._bytes = memoryview(pages), torch.frombuffer(pages, dtype=torch.uint8)
        self._pin(accelerator, pages)

    def fill(self, layout: Layout) -> None:
        self.memory[: len(layout.header)] = layout.header
        for live, offset in layout.places:
            place = slice(offset, offset + live.byte_count)
            if live.memory:
                self.memory[place] = live.memory
                continue
            copy = self._bytes[place].view(live.dtype)
            for span in live.split(_COPY_BYTES):
                copy[span.start - live.start : span.stop - live.start].copy_(live.read(span))

    def describe(self, layout: Layout) -> dict[str, Any]:
        """Its entry in the manifest. It reads nothing of the live state, so any thread may."""
        pieces = []
        for each, offset in layout.places:
            memory = self.memory[offset : offset + each.byte_count]
            starts = range(0, len(memory), CHUNK_BYTES)
            sums = [checksum(memory[start : start + CHUNK_BYTES]) for start in starts]
            place = {"tensor": each.tensor, "box": each.box, "start": each.start, "stop": each.stop}
            pieces.append(place | {"checksums": sums})
        header = layout.header
        return {"header_bytes": len(header), "header_checksum": checksum(header), "pieces": pieces}

    def _pin(self, accelerator: Accelerator, pages: mmap.mmap) -> None:
        """If the backend cannot, the copy is only slower."""
        address, size = self._bytes.data_ptr(), len(pages) + -len(pages) % mmap.PAGESIZE
        can_pin = accelerator.has_pinned_memory()
        can_pin &= mmap.PAGESIZE % accelerator.pin_memory_alignment() == 0
        if can_pin and accelerator.register_host_memory(address, size):
            weakref.finalize(self, _unpin, accelerator, pages, address, os.getpid()).atexit = False


def _open_alone(path: Path) -> BinaryIO:
    """A worker from before a restart may yet live, and write to its mapping. It keeps that file."""
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # held for as long as it is mapped
    except BlockingIOError:
        file.close()
        path.unlink()
        return _open_alone(path)
    return file


def _unpin(accelerator: Accelerator, pages: mmap.mmap, address: int, owner: int) -> None:
    """`pages` stay mapped until this has run."""
    if os.getpid() == owner:
        accelerator.unregister_host_memory(address)
