"""The ranges of tensors that a rank saves, and the files that they go into."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from anyzero.checkpoint import durable, manifest, tensor_file
from anyzero.checkpoint.manifest import CHUNK_BYTES
from anyzero.checkpoint.progress import Progress

MAX_FILE_BYTES = 2 << 30


def weights_name(parameter: str) -> str:
    return f"weights/{parameter}"


def state_name(parameter: str, key: str) -> str:
    return f"optimizer/{parameter}/{key}"


class Span(NamedTuple):
    """Some elements of a flattened tensor."""

    tensor: str
    dtype: torch.dtype
    shape: Sequence[int]
    start: int
    stop: int
    read: Callable[[slice], torch.Tensor]
    """Takes positions in the flattened tensor."""

    @staticmethod
    def whole(name: str, tensor: torch.Tensor) -> "Span":
        flat = tensor.reshape(-1)
        return Span(name, tensor.dtype, tensor.shape, 0, len(flat), flat.__getitem__)

    @property
    def byte_count(self) -> int:
        return (self.stop - self.start) * self.dtype.itemsize

    def description(self) -> Any:
        """Its tensor's entry in the manifest."""
        return {"dtype": tensor_file.dtype_name(self.dtype), "shape": list(self.shape)}

    def parts(self, max_bytes: int) -> list[slice]:
        step = max_bytes // self.dtype.itemsize
        return [slice(i, min(i + step, self.stop)) for i in range(self.start, self.stop, step)]


def write_files(
    folder: Path, prefix: str, spans: Sequence[Span], progress: Progress
) -> dict[str, manifest.File]:
    """The optimizer's state has files of its own, so that the model loads without them."""
    files = {}
    for kind in ("model", "optimizer"):
        chosen = (s for s in spans if s.tensor.startswith("optimizer/") == (kind == "optimizer"))
        for number, members in enumerate(_fill_files(chosen)):
            name = f"{prefix}-{kind}{number}.safetensors"
            files[name] = _write_file(folder / name, members, progress)
    durable.sync_folder(folder)
    return files


def _fill_files(spans: Iterable[Span]) -> list[dict[str, Span]]:
    files: list[dict[str, Span]] = []
    room = 0
    parts = (s._replace(start=p.start, stop=p.stop) for s in spans for p in s.parts(MAX_FILE_BYTES))
    for part in parts:
        if part.byte_count > room:
            files.append({})
            room = MAX_FILE_BYTES
        files[-1][part.tensor] = part
        room -= part.byte_count
    return files


def _write_file(path: Path, spans: dict[str, Span], progress: Progress) -> manifest.File:
    entries = {
        key: tensor_file.Entry(
            span.dtype, [span.stop - span.start], map(span.read, span.parts(CHUNK_BYTES))
        )
        for key, span in spans.items()
    }
    with durable.new_file(path) as file:
        header, checksums = tensor_file.write(file, entries, progress)
    pieces = [
        manifest.Piece(tensor=key, start=spans[key].start, stop=spans[key].stop, checksums=sums)
        for key, sums in checksums.items()
    ]
    return manifest.File(
        header_bytes=len(header), header_checksum=manifest.checksum(header), pieces=pieces
    )
