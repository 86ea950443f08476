"""Where a shard's optimizer state is kept, and how the shard reaches a fused op."""

from collections.abc import Iterator, Sequence

import torch

from anyzero.hal.ops import Chunk
from anyzero.optim.shards import Piece, Shard
from anyzero.zero.offload import store
from anyzero.zero.offload.places import Place
from anyzero.zero.offload.ring import Job, Operand, Ring
from anyzero.zero.offload.staging import spans
from anyzero.zero.offload.store import Store
from anyzero.zero.params.local_slice import LocalSlice


class ShardState:
    def __init__(self, shard: Shard) -> None:
        self._gradient, self._flat = shard.gradient, shard.gradient.flat
        self.is_offloaded = self._flat.places.optimizer is not Place.DEVICE
        self.tensors: dict[str, Store] = {}

    def allocate(self, keys: Sequence[str], value: float) -> None:
        flat, place = self._flat, self._flat.places.optimizer
        for key in () if self.tensors else keys:
            self.tensors[key] = flat.tiers.optimizer.allocate(
                place, len(flat.master), torch.float32
            )
            if value or place is not Place.DISK:
                store.fill(self.tensors[key], slice(None), value)

    def reset(self, piece: Piece, value: float) -> None:
        for tensor in self.tensors.values():
            store.fill(tensor, piece.in_shard, value)

    def holdings(self, piece: Piece) -> dict[str, LocalSlice]:
        return {
            key: LocalSlice(piece.segment, self._flat.owned, [tensor])
            for key, tensor in self.tensors.items()
        }

    def chunk_on_device(self) -> Chunk:
        """The whole shard. Offloaded weights are not in it, and are written afterwards."""
        flat = self._flat
        writes_weights = flat.master is not flat.shard and not flat.is_offloaded
        return Chunk(
            master=flat.master[:],
            gradient=self._gradient.shard[:],
            state=[tensor[:] for tensor in self.tensors.values()],
            weights=flat.shard[:] if writes_weights else None,
        )

    def jobs(self) -> list[Job]:
        flat = self._flat
        operands = [Operand(flat.master), Operand(self._gradient.shard, is_written=False)]
        operands += map(Operand, self.tensors.values())
        if flat.master is not flat.shard:
            operands.append(Operand(flat.shard, is_read=False))
        return [Job(operands, span) for span in spans(len(flat.master))]


def chunks_on_host(states: Sequence[ShardState], ring: Ring) -> Iterator[tuple[ShardState, Chunk]]:
    """The op must be run on each before the next is asked for."""
    owners = [(state, job) for state in states for job in state.jobs()]
    stream = ring.stream([job for _, job in owners])
    for (master, gradient, *rest), (state, job) in zip(stream, owners, strict=True):
        count = len(state.tensors)
        yield (
            state,
            Chunk(
                master=master,
                gradient=gradient,
                state=rest[:count],
                weights=rest[count] if len(rest) > count else None,
                offset=job.span.start,
            ),
        )
