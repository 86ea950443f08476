"""Where a shard's optimizer state is kept, and how the shard reaches a fused op."""

from collections.abc import Iterator, Sequence

import torch

from anyzero.ops import Chunk
from anyzero.optim.shards import Piece, Shard
from anyzero.zero.holding import Holding


class ShardState:
    """State on the device beside the master, so the whole shard is one chunk."""

    def __init__(self, shard: Shard) -> None:
        self._gradient, self._flat = shard.gradient, shard.gradient.flat
        self.tensors: dict[str, torch.Tensor] = {}

    def allocate(self, keys: Sequence[str], value: float) -> None:
        if not self.tensors:
            self.tensors = {key: torch.full_like(self._flat.master, value) for key in keys}

    def reset(self, piece: Piece, value: float) -> None:
        for tensor in self.tensors.values():
            tensor[piece.in_shard].fill_(value)

    def holdings(self, piece: Piece) -> dict[str, Holding]:
        return {
            key: Holding(piece.segment, self._flat.owned, [tensor])
            for key, tensor in self.tensors.items()
        }

    def chunks(self) -> Iterator[Chunk]:
        """The op is run on each before the next is asked for."""
        flat = self._flat
        yield Chunk(
            master=flat.master,
            gradient=self._gradient.shard,
            state=list(self.tensors.values()),
            weights=None if flat.master is flat.shard else flat.shard,
        )
