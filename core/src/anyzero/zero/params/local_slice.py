"""This rank's share of a tensor that is shaped like a parameter."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from anyzero.hal.ops.codec import BlockFormat
from anyzero.zero.offload import arrays
from anyzero.zero.offload.arrays import Array, EncodedArray
from anyzero.zero.plan.layout import Segment
from anyzero.zero.records import records_around


@dataclass(frozen=True)
class LocalSlice:
    """The elements that this rank has of one parameter's weights, gradient or optimizer state.

    Positions count in the flattened parameter.
    """

    segment: Segment
    shard_range: slice
    """The part of the flat that the arrays cover."""
    arrays: Sequence[Array]
    """Copies of the same values, the most exact first."""

    @property
    def span(self) -> slice:
        """The positions that this rank holds. There may be none, and at stage 0 it has them all."""
        return self.segment.overlap(self.shard_range)[0]

    @property
    def dtype(self) -> torch.dtype:
        return self.arrays[0].dtype

    @property
    def format(self) -> BlockFormat | None:
        """How the values are encoded, if they are."""
        return array.format if isinstance(array := self.arrays[0], EncodedArray) else None

    def records(self) -> "LocalSlice":
        """Of encoded values: this rank's share of the bytes that the parameter's records make."""
        (array,), segment = self.arrays, self.segment
        assert isinstance(array, EncodedArray)
        place = records_around(slice(segment.start, segment.stop), array.format)
        shape = torch.Size([place.stop - place.start])
        in_bytes = Segment(segment.name, shape, place.start, place.stop)
        return LocalSlice(in_bytes, records_around(self.shard_range, array.format), [array.records])

    def read(self, span: slice | None = None) -> torch.Tensor:
        """Some or all of the span, on whichever device holds it. It may be a view."""
        return self.arrays[0][self._in_shard(span or self.span)]

    @torch.no_grad()
    def write(self, start: int, values: torch.Tensor) -> None:
        """Write flat values of any dtype and device, which must lie within the span."""
        in_shard = self._in_shard(slice(start, start + values.numel()))
        for array in self.arrays:
            arrays.write(array, in_shard.start, values)

    def write_share_of(self, whole: torch.Tensor) -> None:
        self.write(self.span.start, whole.detach().reshape(-1)[self.span])

    def _in_shard(self, span: slice) -> slice:
        shift = self.segment.start - self.shard_range.start
        return (
            slice(span.start + shift, span.stop + shift) if span.stop > span.start else slice(0, 0)
        )
