"""Where a shard's optimizer state is kept, and how the shard reaches a fused op."""

from collections.abc import Iterator, Sequence

import torch

from anyzero.hal.ops import Chunk
from anyzero.hal.ops.narrow import state_format
from anyzero.hal.ops.narrow_reference import encode_state
from anyzero.optim.shards import FlatShard, ParamShard
from anyzero.zero.offload import arrays
from anyzero.zero.offload.arrays import Array, EncodedArray
from anyzero.zero.offload.places import Place
from anyzero.zero.offload.ring import Operand, Ring, Window
from anyzero.zero.offload.staging import spans
from anyzero.zero.params.local_slice import LocalSlice
from anyzero.zero.plan.narrow import stored_state_dtype
from anyzero.zero.records import records_around


class _EncodedState(EncodedArray):
    """8-bit state, whose writes get the scales that the step itself would give them."""

    def __setitem__(self, span: slice, values: torch.Tensor) -> None:
        """A piece at a time, since rounding in torch takes many times the values' memory."""
        start = span.indices(len(self))[0]
        for piece in spans(len(values)):
            super().__setitem__(slice(start + piece.start, start + piece.stop), values[piece])

    def _encode(self, values: torch.Tensor) -> torch.Tensor:
        return encode_state(values, self.format)


class ShardState:
    """The optimizer state of one flat's shard: an array for each key, in the shard's place."""

    def __init__(self, shard: FlatShard) -> None:
        self._gradient, self._flat = shard.gradient, shard.gradient.flat
        self._params = shard.params
        self.is_offloaded = self._flat.places.optimizer is not Place.DEVICE
        self._dtype = stored_state_dtype(self._flat.context.policy.config)
        self.has_records = self._dtype == torch.uint8
        self.tensors: dict[str, Array] = {}
        """As they are stored: 8-bit state is the bytes of its records."""

    def allocate(self, keys: Sequence[str], value: float) -> None:
        flat, place = self._flat, self._flat.places.optimizer
        if self.tensors:
            return
        for key in keys:
            length = self._stored_at(key, slice(0, len(flat.master))).stop
            self.tensors[key] = flat.tiers.optimizer.allocate(place, length, self._dtype)
            if place is not Place.DISK:
                arrays.fill(self.tensors[key], slice(None), 0)
        for param in self._params if value else ():
            self.reset(param, value, keys)

    def reset(self, param: ParamShard, value: float, keys: Sequence[str]) -> None:
        for key in () if param.is_empty else keys:
            arrays.fill(self.tensors[key], self._stored_at(key, param.in_shard), 0)
            if value:
                arrays.fill(self._values(key), param.in_shard, value)

    def local_slices(self, param: ParamShard) -> dict[str, LocalSlice]:
        return {
            key: LocalSlice(param.segment, self._flat.shard_range, [self._values(key)])
            for key in self.tensors
        }

    def _values(self, key: str) -> Array:
        if not self.has_records:
            return self.tensors[key]
        return _EncodedState(self.tensors[key], state_format(key), torch.bfloat16)

    def _stored_at(self, key: str, span: slice) -> slice:
        return records_around(span, state_format(key)) if self.has_records else span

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

    def windows(self) -> list[Window]:
        flat = self._flat
        operands = [Operand(flat.master), Operand(self._gradient.shard, is_written=False)]
        for key, array in self.tensors.items():
            operands.append(Operand(array, format=state_format(key) if self.has_records else None))
        if flat.master is not flat.shard:
            operands.append(Operand(flat.shard, is_read=False))
        return [Window(operands, span) for span in spans(len(flat.master))]

    def left_alone(self, used: Sequence[bool]) -> list[slice]:
        """The spans that an op does not write: the padding, and parameters that no rank used."""
        updated = [p.in_shard for p in self._params if used[p.index] and not p.is_empty]
        starts = [0, *(span.stop for span in updated)]
        stops = [*(span.start for span in updated), len(self._flat.master)]
        return [slice(*ends) for ends in zip(starts, stops, strict=True) if ends[0] < ends[1]]


def chunks_on_host(
    states: Sequence[ShardState], ring: Ring, used: Sequence[bool]
) -> Iterator[tuple[ShardState, Chunk]]:
    """The offloaded shards, a chunk at a time. Run the op on each before asking for the next."""
    owners = [(state, window) for state in states for window in state.windows()]
    left_alone = {state: state.left_alone(used) for state in states}
    loaded = ring.iterate([window for _, window in owners])
    for (master, gradient, *rest), (state, window) in zip(loaded, owners, strict=True):
        count, offset = len(state.tensors), window.span.start
        weights = rest[count] if len(rest) > count else None
        if weights is not None:  # a buffer that was not read, and all of which is written back
            for span in left_alone[state]:
                if span.stop > offset and span.start < window.span.stop:
                    part = slice(max(0, span.start - offset), span.stop - offset)
                    weights[part].copy_(master[part])
        yield (
            state,
            Chunk(
                master=master,
                gradient=gradient,
                state=rest[:count],
                weights=weights,
                offset=offset,
            ),
        )
