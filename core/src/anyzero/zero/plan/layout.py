"""Where each parameter lies in a flat buffer, and which part of that buffer a rank owns."""

import copy
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from anyzero.hal.ops.codec import BlockFormat

ALIGNMENT = 16  # elements; matrix kernels take slow paths on unaligned weights


@dataclass(frozen=True)
class Segment:
    """The place of one parameter in a flat."""

    name: str
    shape: torch.Size
    start: int
    stop: int

    def view(self, whole: torch.Tensor) -> torch.Tensor:
        return whole[self.start : self.stop].view(self.shape)

    def overlap(self, part: slice) -> tuple[slice, slice]:
        """What it shares with `part`: as a range of the flattened parameter, and of that part."""
        if part.start <= self.start and self.stop <= part.stop:  # the usual case, and quicker
            shift = part.start
            return slice(0, self.stop - self.start), slice(self.start - shift, self.stop - shift)
        first = min(max(self.start, part.start), part.stop)
        length = max(0, min(self.stop, part.stop) - first)
        in_parameter, in_part = max(0, first - self.start), first - part.start
        return slice(in_parameter, in_parameter + length), slice(in_part, in_part + length)


class Layout:
    """The places of a flat's parameters: end to end, and padded to make equal shards."""

    def __init__(
        self, shapes: Iterable[tuple[str, torch.Size]], ranks: int, block_size: int = 1
    ) -> None:
        """Each parameter and each shard starts at a multiple of `block_size`."""
        self.segments: list[Segment] = []
        end, alignment = 0, math.lcm(ALIGNMENT, block_size)
        for name, shape in shapes:
            start = _round_up(end, alignment)
            end = start + shape.numel()
            self.segments.append(Segment(name, shape, start, end))
        self.size = _round_up(max(end, 1), ranks * alignment)
        self.shard_size = self.size // ranks

    def in_records(self, format: BlockFormat) -> "Layout":
        """The same places in bytes, once the flat is encoded. They must all start at blocks."""
        encoded = copy.copy(self)
        encoded.size, encoded.shard_size = format.nbytes(self.size), format.nbytes(self.shard_size)
        places = ((s.name, format.nbytes(s.start), format.nbytes(s.stop)) for s in self.segments)
        encoded.segments = [
            Segment(name, torch.Size([stop - start]), start, stop) for name, start, stop in places
        ]
        return encoded

    def shard(self, index: int) -> slice:
        return slice(index * self.shard_size, (index + 1) * self.shard_size)

    def shards_of(self, segment: Segment) -> range:
        """The indices of the shards that hold some of the segment."""
        return range(segment.start // self.shard_size, -(-segment.stop // self.shard_size))

    def padding(self) -> Iterator[int]:
        """The positions that belong to no parameter."""
        next_starts = [segment.start for segment in self.segments[1:]] + [self.size]
        for segment, next_start in zip(self.segments, next_starts, strict=True):
            yield from range(segment.stop, next_start)

    def __str__(self) -> str:
        first, last = self.segments[0].name, self.segments[-1].name
        return first if first == last else f"{first} to {last}"


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
