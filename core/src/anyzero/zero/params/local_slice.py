"""This rank's share of a tensor that is shaped like a parameter."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from anyzero.zero.offload import store
from anyzero.zero.offload.store import Store
from anyzero.zero.plan.layout import Segment


@dataclass(frozen=True)
class LocalSlice:
    """Weights, a gradient or optimizer state. Positions count in the flattened parameter."""

    segment: Segment
    owned: slice
    """The part of the flat that this rank's shards cover."""
    shards: Sequence[Store]
    """Copies of the same values, the most exact first."""

    @property
    def span(self) -> slice:
        """The positions that this rank holds. There may be none, and at stage 0 it has them all."""
        return self.segment.overlap(self.owned)[0]

    @property
    def dtype(self) -> torch.dtype:
        return self.shards[0].dtype

    def read(self, span: slice | None = None) -> torch.Tensor:
        """Some or all of the span, on whichever device holds it. It may be a view."""
        return self.shards[0][self._in_shard(span or self.span)]

    @torch.no_grad()
    def write(self, start: int, values: torch.Tensor) -> None:
        """Write flat values of any dtype and device, which must lie within the span."""
        for shard in self.shards:
            store.write(shard, self._in_shard(slice(start, start + len(values))).start, values)

    def write_share_of(self, whole: torch.Tensor) -> None:
        self.write(self.span.start, whole.detach().reshape(-1)[self.span])

    def _in_shard(self, span: slice) -> slice:
        shift = self.segment.start - self.owned.start
        return (
            slice(span.start + shift, span.stop + shift) if span.stop > span.start else slice(0, 0)
        )
