"""Read any range of a checkpoint's tensors. No byte is handed out before it is verified."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from anyzero.checkpoint.format.folder import latest_tag, newest_first, read_manifest, require_folder
from anyzero.checkpoint.format.manifest import (
    CHUNK_BYTES,
    NAME,
    DamageError,
    Manifest,
    Piece,
    checksum,
)
from anyzero.checkpoint.format.tensor_file import memory_of
from anyzero.checkpoint.progress import Progress

_NODE_LOCAL = (
    " This checkpoint was saved to each host's own disk. Load it with the same layout, or first "
    "copy every host's files into one folder."
)


class _Location(NamedTuple):
    """Where a piece is: its file, and the offset of its first byte."""

    file: str
    offset: int
    piece: Piece


class Reader:
    """An open checkpoint, from which any range of any tensor can be read and verified."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self._checked: set[str] = set()
        self._buffer = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu")
        self._locations = defaultdict[str, list[_Location]](list)
        self.elsewhere = {
            name for name in manifest.files if manifest.node_local and not (folder / name).exists()
        }
        """The files that are presumably on other hosts."""
        here = [name for name in manifest.files if name not in self.elsewhere]
        self._expected = here or list(manifest.files)  # with none here, all are missing
        for name in sorted(manifest.files, key=self.elsewhere.__contains__):  # those here first
            for location in self._locations_in(name):
                self._locations[location.piece.tensor].append(location)

    @staticmethod
    def open(path: Path, tag: object = None) -> "Reader":
        folder = require_folder(path, tag)
        return Reader(folder, read_manifest(folder))

    def dtype(self, tensor: str) -> torch.dtype:
        if tensor not in self.manifest.tensors:
            raise DamageError(f"{self.folder / NAME} is damaged: it lacks the tensor {tensor!r}.")
        dtype: torch.dtype = getattr(torch, self.manifest.tensors[tensor].dtype)
        return dtype

    def chunks(self, tensor: str, span: slice | None = None) -> Iterator[tuple[int, torch.Tensor]]:
        """Positions and the flat values that begin there, each valid until the next read."""
        for location, start, stop in self._cover(tensor, span):
            yield from self._read(location, start, stop)

    def whole(self, tensor: str, dtype: torch.dtype | None = None) -> torch.Tensor:
        dtype = dtype or self.dtype(tensor)
        self._cover(tensor, None)  # so that a size that no file bears out is never allocated
        values = torch.empty(self.manifest.tensors[tensor].shape, dtype=dtype, device="cpu")
        for start, chunk in self.chunks(tensor):
            values.view(-1)[start : start + len(chunk)] = chunk
        return values

    def check_files(self) -> None:
        """Raise if one is missing or cut short. It reads only their headers."""
        for name in self._expected:
            self._check_file(name)

    def problems(self) -> Iterator[str]:
        """Read everything, and tell of each file that is not as it was saved."""
        total = sum(map(self.manifest.file_size, self._expected))
        progress = Progress(f"Verifying {self.folder}", total)
        for name in self._expected:
            try:
                self._check_file(name)
                for location in self._locations_in(name):
                    for _, chunk in self._read(location, location.piece.start, location.piece.stop):
                        progress.advance(chunk.nbytes)
            except (DamageError, OSError) as error:
                yield str(error)

    def _locations_in(self, name: str) -> Iterator[_Location]:
        offset = self.manifest.files[name].header_bytes
        for piece in self.manifest.files[name].pieces:
            yield _Location(name, offset, piece)
            offset += self.manifest.bytes_of(piece)

    def _cover(self, tensor: str, span: slice | None) -> list[tuple[_Location, int, int]]:
        """The pieces to read for a span, each with the positions to take from it.

        Pieces overlap where several hosts have a copy. One in a file that is here is preferred.
        """
        span = span or slice(0, self.manifest.tensors[tensor].numel)
        parts, start = [], span.start
        while start < span.stop:
            location = next(
                p for p in self._locations[tensor] if p.piece.start <= start < p.piece.stop
            )
            self._check_file(location.file)
            parts.append((location, start, min(location.piece.stop, span.stop)))
            start = location.piece.stop
        return parts

    def _check_file(self, name: str) -> None:
        if name in self._checked:
            return
        path, described = self.folder / name, self.manifest.files[name]
        if not path.is_file():
            raise DamageError(f"{path} is missing.{_NODE_LOCAL if self.elsewhere else ''}")
        if (size := path.stat().st_size) != (expected := self.manifest.file_size(name)):
            raise DamageError(
                f"{path} is damaged: it has {size} bytes, and should have {expected}."
            )
        with path.open("rb") as file:
            if checksum(file.read(described.header_bytes)) != described.header_checksum:
                raise DamageError(f"{path} is damaged: its header does not match its checksum.")
        self._checked.add(name)

    def _read(
        self, location: _Location, start: int, stop: int
    ) -> Iterator[tuple[int, torch.Tensor]]:
        path, piece = self.folder / location.file, location.piece
        buffer = self._buffer.view(self.dtype(piece.tensor))
        skipped = (start - piece.start) // len(buffer)
        positions = range(piece.start + skipped * len(buffer), stop, len(buffer))
        with path.open("rb") as file:
            file.seek(location.offset + skipped * CHUNK_BYTES)
            for index, first in enumerate(positions, skipped):
                chunk = buffer[: piece.stop - first]
                memory = memory_of(chunk)
                if (
                    file.readinto(memory) < len(memory)
                    or checksum(memory) != piece.checksums[index]
                ):
                    raise DamageError(
                        f"{path} is damaged: {piece.tensor} does not match its checksum."
                    )
                yield max(first, start), chunk[max(0, start - first) : stop - first]


def intact_alternative(root: Path, damaged_tag: object) -> str:
    """A sentence that names the newest other checkpoint that verifies, if there is one."""
    damaged = root / str(damaged_tag or latest_tag(root))
    for folder, manifest in newest_first(root):
        if folder != damaged and not any(Reader(folder, manifest).problems()):
            return f" {folder} is intact: to load it instead, ask for the tag {folder.name!r}."
    return ""
