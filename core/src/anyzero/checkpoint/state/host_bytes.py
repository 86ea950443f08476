"""Reach small slices as plain memory. A call into torch costs more than their bytes do."""

import torch

from anyzero.checkpoint.format.tensor_file import memory_of
from anyzero.zero.params.local_slice import LocalSlice

SMALL_BYTES = 32 << 10


class HostBytes:
    """The memory of the arrays that one save or load has met, where that is the host's."""

    def __init__(self) -> None:
        self._arrays: dict[int, tuple[object, memoryview | None, int]] = {}

    def of(self, local: LocalSlice) -> memoryview | None:
        """The live bytes of its most exact copy, if they are few and in host memory."""
        if id(array := local.arrays[0]) not in self._arrays:
            memory = None
            if type(array) is torch.Tensor and array.is_cpu and _is_as_stored(array):
                memory = memory_of(array)
            self._arrays[id(array)] = array, memory, array.dtype.itemsize  # which keeps its id
        _, memory, size = self._arrays[id(array)]
        in_shard = local.segment.overlap(local.shard_range)[1]
        start, stop = in_shard.start * size, in_shard.stop * size
        return memory[start:stop] if memory and 0 < stop - start <= SMALL_BYTES else None


def _is_as_stored(array: torch.Tensor) -> bool:
    return array.is_contiguous() and not (array.is_conj() or array.is_neg())
