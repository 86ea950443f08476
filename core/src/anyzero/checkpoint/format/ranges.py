"""The ranges of tensors that a rank saves, and the files that they go into."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from anyzero.checkpoint.format import durable, manifest, tensor_file
from anyzero.checkpoint.format.manifest import CHUNK_BYTES
from anyzero.checkpoint.progress import Progress

MAX_FILE_BYTES = 2 << 30
MAX_HEADER_BYTES = 90_000_000  # the safetensors library reads no header of over 100 MB
_ENTRY_BYTES, _CHARACTER_BYTES = 100, 12
"""The most that a header's entry takes without its name, and for each character of that."""


def weights_name(parameter: str) -> str:
    return f"weights/{parameter}"


def buffer_name(buffer: str) -> str:
    return f"buffers/{buffer}"


def state_name(parameter: str, key: str) -> str:
    return f"optimizer/{parameter}/{key}"


class TensorRange(NamedTuple):
    """The elements of a flattened tensor that a rank is to write, and a way to read them.

    It is stored as one piece, or as several if it is larger than a file.
    """

    tensor: str
    dtype: torch.dtype
    shape: Sequence[int]
    start: int
    stop: int
    read: Callable[[slice], torch.Tensor]
    """Takes positions in the flattened tensor."""
    memory: memoryview | None = None
    """All of its bytes, if they are less than a chunk and at hand."""
    box: int | None = None
    """If positions count in a box of the tensor, that box's number in the manifest."""
    encoded: manifest.Tensor | None = None
    """If its values are the bytes of a tensor's records, that tensor."""

    @staticmethod
    def whole(name: str, tensor: torch.Tensor) -> "TensorRange":
        flat = tensor.reshape(-1)
        return TensorRange(name, tensor.dtype, tensor.shape, 0, len(flat), flat.__getitem__)

    @property
    def byte_count(self) -> int:
        return (self.stop - self.start) * self.dtype.itemsize

    def description(self) -> Any:
        """Its tensor's entry in the manifest."""
        if self.encoded:
            return self.encoded.model_dump()
        return {"dtype": tensor_file.dtype_name(self.dtype), "shape": list(self.shape)}

    def split(self, max_bytes: int) -> list[slice]:
        """Its positions, as consecutive spans of at most that size."""
        step = max_bytes // self.dtype.itemsize
        if 0 < self.stop - self.start <= step:
            return [slice(self.start, self.stop)]
        return [slice(i, min(i + step, self.stop)) for i in range(self.start, self.stop, step)]

    def pieces(self, max_bytes: int) -> list["TensorRange"]:
        """Consecutive ranges of at most that size."""
        if 0 < self.byte_count <= max_bytes:
            return [self]
        spans = self.split(max_bytes)
        return [self._replace(start=span.start, stop=span.stop, memory=None) for span in spans]


def write_files(
    folder: Path, prefix: str, ranges: Sequence[TensorRange], progress: Progress
) -> dict[str, Any]:
    """Returns the files' entries in the manifest.

    The optimizer's state has files of its own, so that the model loads without them.
    """
    by_kind: dict[str, list[TensorRange]] = {"model": [], "optimizer": []}
    for each in ranges:
        by_kind["optimizer" if each.tensor.startswith("optimizer/") else "model"].append(each)
    files = {}
    for kind, chosen in by_kind.items():
        for number, members in enumerate(_fill_files(chosen)):
            name = f"{prefix}-{kind}{number}.safetensors"
            files[name] = _write_file(folder / name, members, progress)
    durable.sync_folder(folder)
    return files


def _fill_files(ranges: Iterable[TensorRange]) -> list[dict[str, TensorRange]]:
    """The pieces of each file, by their tensors' names."""
    files: list[dict[str, TensorRange]] = []
    room = header_room = 0
    for each in ranges:
        entry_bytes = _ENTRY_BYTES + _CHARACTER_BYTES * len(each.tensor)
        for piece in each.pieces(MAX_FILE_BYTES):
            room, header_room = room - piece.byte_count, header_room - entry_bytes
            if room < 0 or header_room < 0:
                files.append({})
                room = MAX_FILE_BYTES - piece.byte_count
                header_room = MAX_HEADER_BYTES - entry_bytes
            files[-1][piece.tensor] = piece
    return files


def _write_file(path: Path, ranges: dict[str, TensorRange], progress: Progress) -> dict[str, Any]:
    entries = {
        key: tensor_file.StreamedTensor(
            each.dtype,
            (each.stop - each.start,),
            (each.memory,) if each.memory else map(each.read, each.split(CHUNK_BYTES)),
        )
        for key, each in ranges.items()
    }
    with durable.new_file(path) as file:
        header, checksums = tensor_file.write(file, entries, progress)
    pieces = [
        {"tensor": key, "box": each.box, "start": each.start, "stop": each.stop, "checksums": sums}
        for key, sums in checksums.items()
        for each in [ranges[key]]
    ]
    digest = manifest.checksum(header)
    return {"header_bytes": len(header), "header_checksum": digest, "pieces": pieces}
