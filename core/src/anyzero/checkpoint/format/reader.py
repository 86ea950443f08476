"""Read any range of any box of a checkpoint's tensors, and verify each byte that is handed out."""

import math
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import torch

from anyzero.checkpoint.format import boxes
from anyzero.checkpoint.format.boxes import Runs
from anyzero.checkpoint.format.folder import latest_tag, newest_first, read_manifest, require_folder
from anyzero.checkpoint.format.manifest import (
    CHUNK_BYTES,
    NAME,
    DamageError,
    Manifest,
    checksum,
    damaged,
)
from anyzero.checkpoint.format.tensor_file import memory_of
from anyzero.checkpoint.progress import Progress
from anyzero.hal.ops.codec import BlockFormat
from anyzero.zero.records import decode_span, records_around

_BLOCK_BYTES, _MOST_BLOCKS = 1 << 17, 16
_NOTHING = memoryview(b"")
_NODE_LOCAL = (
    " This checkpoint was saved to each host's own disk. Load it with the same layout, or first "
    "copy every host's files into one folder."
)


class _Location(NamedTuple):
    """A piece, with its file and the offset there of its first byte."""

    file: str
    offset: int
    tensor: str
    box: int | None
    start: int
    stop: int
    item_size: int
    checksums: list[str]


_Chunk = tuple[str, int, int]
"""A chunk of a piece, as the piece's file and offset, and the position of its first element."""


class Reader:
    """An open checkpoint, from which any range of any tensor can be read and verified."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self._checked: set[str] = set()
        self._dtypes: dict[str, torch.dtype] = {
            name: getattr(torch, tensor.dtype) for name, tensor in manifest.tensors.items()
        }
        self._buffer = memory_of(torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu"))
        self._blocks: dict[str, tuple[int, memoryview]] = {}
        """For a few files, the bytes that were last read ahead, and their offset."""
        self._boxes = manifest.boxes()
        self._locations = defaultdict[str, dict[int | None, list[_Location]]](dict)
        """Each tensor's pieces, by their box."""
        self._chunks: dict[_Chunk, torch.Tensor] = {}
        """Those that the last read of a box ended in, and in which the next is likely to begin."""
        self.elsewhere = {
            name for name in manifest.files if manifest.node_local and not (folder / name).exists()
        }
        """The files that are presumably on other hosts."""
        here = [name for name in manifest.files if name not in self.elsewhere]
        self._expected = here or list(manifest.files)  # with none here, all are missing
        locations = [location for name in manifest.files for location in self._locations_in(name)]
        for location in sorted(locations, key=attrgetter("start")):
            self._locations[location.tensor].setdefault(location.box, []).append(location)

    @staticmethod
    def open(path: Path, tag: object = None) -> "Reader":
        folder = require_folder(path, tag)
        return Reader(folder, read_manifest(folder))

    def dtype(self, tensor: str) -> torch.dtype:
        if tensor not in self._dtypes:
            raise damaged(self.folder / NAME, f"it lacks the tensor {tensor!r}")
        return self._dtypes[tensor]

    def format(self, tensor: str) -> BlockFormat | None:
        """How the tensor is encoded, if it is. Its values are decoded as they are read."""
        encoding = self.manifest.tensors[tensor].encoding
        return BlockFormat(encoding.element, encoding.block_size) if encoding else None

    def has_box(self, tensor: str, box: Runs | None) -> bool:
        """Whether that very box was saved. An encoded tensor's blocks are those of its boxes."""
        return self._pieces_of(tensor, box) is not None

    def records(
        self, tensor: str, span: slice, box: Runs | None
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """As `chunks`, but a span of the bytes that encode a box which was saved."""
        for location, start, stop in self._cover(self._pieces_of(tensor, box) or [], span):
            for position, memory in self._read(location, start, stop):
                yield position, torch.frombuffer(memory, dtype=torch.uint8)

    def chunks(
        self, tensor: str, span: slice | None = None, box: Runs | None = None
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Positions and the flat values that begin there, each valid until the next read.

        With a `box`, positions count in that box of the tensor. It need not be one that was saved.
        """
        dtype = self.dtype(tensor)
        for position, memory in self._memory(tensor, span, box):
            yield position, torch.frombuffer(memory, dtype=dtype)

    def verified(self, tensor: str, span: slice, box: Runs | None = None) -> Iterator[memoryview]:
        """The span's bytes, in chunks that are each valid until the next read."""
        return (memory for _, memory in self._memory(tensor, span, box))

    def whole(
        self, tensor: str, dtype: torch.dtype | None = None, box: Runs | None = None
    ) -> torch.Tensor:
        """All of a tensor, or all of one box of it."""
        dtype = dtype or self.dtype(tensor)
        if box is None:  # so that a size that no file bears out is never allocated
            for pieces in self._locations[tensor].values():
                self._cover(pieces, slice(0, max(piece.stop for piece in pieces)))
        shape = self.manifest.tensors[tensor].shape if box is None else boxes.sizes_of(box)
        values = torch.empty(shape, dtype=dtype, device="cpu")
        for start, chunk in self.chunks(tensor, box=box):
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
                    for _, chunk in self._read(location, location.start, location.stop):
                        progress.advance(len(chunk))
            except (DamageError, OSError) as error:
                yield str(error)

    def _locations_in(self, name: str) -> Iterator[_Location]:
        offset = self.manifest.files[name].header_bytes
        for piece in self.manifest.files[name].pieces:
            tensor, start, stop = piece.tensor, piece.start, piece.stop
            size = self.manifest.tensors[tensor].item_size
            yield _Location(name, offset, tensor, piece.box, start, stop, size, piece.checksums)
            offset += (stop - start) * size

    def _memory(
        self, tensor: str, span: slice | None, box: Runs | None
    ) -> Iterator[tuple[int, memoryview]]:
        shape, format = self.manifest.tensors[tensor].shape, self.format(tensor)
        span = span or slice(0, math.prod(shape if box is None else boxes.sizes_of(box)))
        if span.start >= span.stop:
            return
        if not format and (same := self._pieces_of(tensor, box)):
            for location, start, stop in self._cover(same, span):
                yield from self._read(location, start, stop)
            return
        box, read = box or boxes.whole(shape), self._decode if format else self._put_together
        length = CHUNK_BYTES // self.dtype(tensor).itemsize
        for start in range(span.start, span.stop, length):
            window = slice(start, min(start + length, span.stop))
            yield start, memory_of(read(tensor, box, window))

    def _pieces_of(self, tensor: str, box: Runs | None) -> list[_Location] | None:
        stored = self._locations[tensor]
        if box is None and None in stored:
            return stored[None]
        box = box or boxes.whole(self.manifest.tensors[tensor].shape)
        return next((pieces for pieces in stored.values() if self._box(pieces[0]) == box), None)

    def _box(self, piece: _Location) -> Runs:
        if piece.box is None:
            return boxes.whole(self.manifest.tensors[piece.tensor].shape)
        return self._boxes[piece.box]

    def _put_together(self, tensor: str, box: Runs, span: slice) -> torch.Tensor:
        """A span of a box, from the chunks of the stored boxes that have some of it."""
        values = torch.empty(span.stop - span.start, dtype=self.dtype(tensor), device="cpu")
        earlier, self._chunks = self._chunks, {}
        for pieces in self._locations[tensor].values():
            source, last = self._box(pieces[0]), {}
            strides = boxes.strides_of(source), boxes.strides_of(box)
            for piece, part in self._chunks_around(pieces, box, span):
                if not (copies := list(boxes.copies(source, part, box, span))):
                    continue
                key = piece.file, piece.offset, part.start
                chunk = earlier.pop(key) if key in earlier else self._chunk(piece, part)
                for sizes, there, here in copies:
                    block = chunk.as_strided(sizes, strides[0], there - part.start)
                    values.as_strided(sizes, strides[1], here - span.start).copy_(block)
                last = {key: chunk}
            self._chunks |= last
        return values

    def _decode(self, tensor: str, box: Runs, span: slice) -> torch.Tensor:
        """A span of a box, from the records of the stored boxes that have some of it."""
        if self.has_box(tensor, box):
            return self._decode_saved(tensor, box, span)
        values = torch.empty(span.stop - span.start, dtype=self.dtype(tensor), device="cpu")
        for pieces in self._locations[tensor].values():
            source = self._box(pieces[0])
            strides, needed = boxes.strides_of(source), _needed(source, box, span)
            for start in range(needed.start, needed.stop, CHUNK_BYTES):
                part = slice(start, min(start + CHUNK_BYTES, needed.stop))
                if not (copies := list(boxes.copies(source, part, box, span))):
                    continue
                chunk = self._decode_saved(tensor, source, part)
                for sizes, there, here in copies:
                    block = chunk[there - start :].as_strided(sizes, strides)
                    values.as_strided(sizes, boxes.strides_of(box), here - span.start).copy_(block)
        return values

    def _decode_saved(self, tensor: str, box: Runs, span: slice) -> torch.Tensor:
        format = self.format(tensor)
        assert format is not None
        place = records_around(span, format)
        records = torch.empty(place.stop - place.start, dtype=torch.uint8, device="cpu")
        for start, chunk in self.records(tensor, place, box):
            records[start - place.start :][: len(chunk)] = chunk
        return decode_span(records, format, span, self.dtype(tensor))

    def _chunks_around(
        self, pieces: list[_Location], box: Runs, span: slice
    ) -> Iterator[tuple[_Location, slice]]:
        """The chunks of one stored box, from the first to the last that the span has some of."""
        needed = _needed(self._box(pieces[0]), box, span)
        for piece, start, stop in self._cover(pieces, needed):
            length = CHUNK_BYTES // piece.item_size
            for first in range(start - (start - piece.start) % length, stop, length):
                yield piece, slice(first, min(first + length, piece.stop))

    def _chunk(self, piece: _Location, part: slice) -> torch.Tensor:
        ((_, memory),) = self._read(piece, part.start, part.stop)
        return torch.frombuffer(memory, dtype=self.dtype(piece.tensor)).clone()

    def _cover(self, pieces: list[_Location], span: slice) -> list[tuple[_Location, int, int]]:
        """Those of a box's pieces to read for a span, each with the positions to take from it.

        Pieces overlap where several hosts have a copy. One in a file that is here is preferred.
        """
        parts, start = [], span.start
        for piece in pieces:
            stop = min(piece.stop, span.stop)
            if piece.start <= start < stop and piece.file not in self.elsewhere:
                self._check_file(piece.file)
                parts.append((piece, start, stop))
                start = stop
        if start < span.stop:
            file = next(piece.file for piece in pieces if start < piece.stop)
            raise DamageError(f"{self.folder / file} is missing.{_NODE_LOCAL}")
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

    def _read(self, piece: _Location, start: int, stop: int) -> Iterator[tuple[int, memoryview]]:
        """Positions, and the verified bytes that begin there."""
        name, offset, size = piece.file, piece.offset, piece.item_size
        length = CHUNK_BYTES // size
        for index in range((start - piece.start) // length, -(-(stop - piece.start) // length)):
            first = piece.start + index * length
            memory = self._buffer[: (piece.stop - first) * size]
            is_filled = self._fill(memory, name, offset + index * CHUNK_BYTES)
            if not is_filled or checksum(memory) != piece.checksums[index]:
                raise damaged(self.folder / name, f"{piece.tensor} does not match its checksum")
            yield max(first, start), memory[max(0, start - first) * size : (stop - first) * size]

    def _fill(self, memory: memoryview, name: str, offset: int) -> bool:
        """Small pieces are read many at once, since opening a file costs more than they do."""
        if len(memory) > _BLOCK_BYTES // 4:
            with (self.folder / name).open("rb") as file:
                file.seek(offset)
                return file.readinto(memory) == len(memory)
        start, block = self._blocks.get(name, (0, _NOTHING))
        if not start <= offset <= start + len(block) - len(memory):
            with (self.folder / name).open("rb") as file:
                start, block = file.seek(offset), memoryview(file.read(_BLOCK_BYTES))
            if len(self._blocks) == _MOST_BLOCKS:
                self._blocks.clear()
            self._blocks[name] = start, block
            if len(block) < len(memory):
                return False
        memory[:] = block[offset - start : offset - start + len(memory)]
        return True


def _needed(source: Runs, box: Runs, span: slice) -> slice:
    """The positions in `source`, from the first to the last, that a span of `box` has too."""
    strides, everything = boxes.strides_of(source), slice(0, math.prod(boxes.sizes_of(source)))
    if not (copies := list(boxes.copies(source, everything, box, span))):
        return slice(0, 0)
    lasts = (
        there + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        for sizes, there, _ in copies
    )
    return slice(min(copy.source for copy in copies), max(lasts) + 1)


def intact_alternative(root: Path, damaged_tag: object) -> str:
    """A sentence that names the newest other checkpoint that verifies, if there is one."""
    refused = root / str(damaged_tag or latest_tag(root))
    for folder, manifest in newest_first(root):
        if folder != refused and not any(Reader(folder, manifest).problems()):
            return f" {folder} is intact: to load it instead, ask for the tag {folder.name!r}."
    return ""
