"""Write safetensors a chunk at a time. The library's own writer wants every tensor in memory."""

import ctypes
import json
import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, BinaryIO, NamedTuple

import torch

from anyzero.checkpoint.format import durable
from anyzero.checkpoint.format.manifest import checksum
from anyzero.checkpoint.progress import Progress

SAFETENSORS_DTYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}
_WRITEBACK_BYTES = 32 << 20
_AnyMemory = ctypes.c_ubyte * (1 << 48)  # making a type for each length would be slow


class StreamedTensor(NamedTuple):
    """An entry of a safetensors file, whose values are produced while the file is written."""

    dtype: torch.dtype
    shape: Sequence[int]
    chunks: Iterable[torch.Tensor | memoryview]
    """Each chunk is written before the next is asked for, so they may share a buffer."""

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def memory_of(tensor: torch.Tensor) -> memoryview:
    """Its bytes on the host. `Tensor.numpy` would forbid resizing its storage ever after."""
    tensor = tensor.cpu()
    if tensor.is_conj() or tensor.is_neg() or not tensor.is_contiguous():
        tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    memory: Any = _AnyMemory.from_address(tensor.data_ptr())
    memory.owner = tensor
    return memoryview(memory).cast("B")[: tensor.nbytes]


def write(
    file: BinaryIO, entries: dict[str, StreamedTensor], progress: Progress
) -> tuple[bytes, dict[str, list[str]]]:
    """Returns the header, and the checksums of each entry's chunks in the file's order."""
    entries = in_file_order(entries)
    header = header_of(entries)
    file.write(header)
    checksums: dict[str, list[str]] = {key: [] for key in entries}
    started, written = 0, len(header)
    for key, entry in entries.items():
        for chunk in entry.chunks:
            memory = chunk if isinstance(chunk, memoryview) else memory_of(chunk)
            checksums[key].append(checksum(memory))
            written += file.write(memory)
            progress.advance(len(memory))
            if written - started >= _WRITEBACK_BYTES:
                durable.start_writeback(file, started, _WRITEBACK_BYTES)
                started += _WRITEBACK_BYTES
    return header, checksums


def in_file_order(entries: dict[str, StreamedTensor]) -> dict[str, StreamedTensor]:
    """With the widest first, every entry is aligned."""
    return dict(sorted(entries.items(), key=lambda item: -item[1].dtype.itemsize))


def header_of(entries: dict[str, StreamedTensor]) -> bytes:
    table: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for key, entry in entries.items():
        dtype, shape = SAFETENSORS_DTYPES.get(entry.dtype), list(entry.shape)
        end = offset + entry.byte_count
        table[key] = {
            "dtype": dtype or "U8",
            "shape": shape if dtype else [*shape, entry.dtype.itemsize],
            "data_offsets": [offset, end],
        }
        offset = end
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 16)
    return len(text).to_bytes(8, "little") + text
