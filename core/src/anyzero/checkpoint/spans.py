"""The ranges of tensors that a rank saves, and the files that they go into."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from anyzero.checkpoint import durable, manifest, tensor_file
from anyzero.checkpoint.progress import Progress

MAX_FILE_BYTES = 2 << 30


def weights_name(parameter: str) -> str:
    return f"weights/{parameter}"


def state_name(parameter: str, key: str) -> str:
    return f"optimizer/{parameter}/{key}"


@dataclass(frozen=True)
class Span:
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

    def description(self) -> manifest.Tensor:
        return manifest.Tensor(dtype=tensor_file.dtype_name(self.dtype), shape=list(self.shape))

    def split(self, max_bytes: int) -> Iterator["Span"]:
        step = max_bytes // self.dtype.itemsize
        for start in range(self.start, self.stop, step):
            yield replace(self, start=start, stop=min(start + step, self.stop))

    def chunks(self) -> Iterator[torch.Tensor]:
        for part in self.split(manifest.CHUNK_BYTES):
            yield self.read(slice(part.start, part.stop))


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
    for part in (part for span in spans for part in span.split(MAX_FILE_BYTES)):
        if part.byte_count > room:
            files.append({})
            room = MAX_FILE_BYTES
        files[-1][part.tensor] = part
        room -= part.byte_count
    return files


def _write_file(path: Path, spans: dict[str, Span], progress: Progress) -> manifest.File:
    entries = {
        key: tensor_file.Entry(span.dtype, [span.stop - span.start], span.chunks())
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
