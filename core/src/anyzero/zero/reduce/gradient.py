"""A flat's gradient, on its way from the parameters to this rank's shard."""

import torch

from anyzero.comm import DONE, Handle
from anyzero.hal.ops.checks import FLOATS
from anyzero.zero.agreement.board import Kind
from anyzero.zero.offload.parking import State
from anyzero.zero.offload.store import Store
from anyzero.zero.params.buffer import WholeBuffer
from anyzero.zero.params.flat import Flat
from anyzero.zero.params.local_slice import LocalSlice
from anyzero.zero.reduce.local_gradient import LocalGradient


class FlatGradient:
    """Gradients are added to the local one, and reducing that adds it to the shard.

    Either may happen any number of times, in any order, so nothing needs to count uses.
    """

    def __init__(self, flat: Flat) -> None:
        policy, transport = flat.model.policy, flat.model.transport
        self.flat, self._tiers, self._transport = flat, flat.tiers, transport
        dtype = policy.reduction_dtype(flat.dtype)
        self.whole = WholeBuffer(flat.layout, dtype, transport.device, flat.model.pool)
        self.keeps_whole = not policy.shards_gradients
        self.shard: Store
        if self.keeps_whole:
            self.whole.allocate()
            self.shard = self.whole.tensor if flat.owns_all else self.whole.tensor[flat.owned]
        else:
            self.shard = self._new_shard(policy.gradient_shard_dtype(flat.dtype))
        self.used: set[int] = set()
        """The positions that have had a gradient on this rank since the last step."""
        self.history: list[tuple[int, ...]] = []
        """What has changed the shard since it was cleared: a reduction, or positions discarded."""
        self._local = LocalGradient(flat.layout, self.whole)
        self._reduces_terms = transport.reduces_terms and dtype in FLOATS and not flat.owns_all
        self._reduction: tuple[Handle, torch.Tensor] | None = None
        self._totals: torch.Tensor | None = None
        self._about = f"a reduction of the gradients of {flat.name}"
        self._number = transport.agreement.enrol(self)
        self._accumulation_dtype = policy.accumulation_dtype(dtype)

    @property
    def is_reduced(self) -> bool:
        """Whether the shard has been given a value since the last step."""
        return bool(self.history)

    @property
    def has_unreduced(self) -> bool:
        return bool(self._local)

    def add(self, position: int, gradient: torch.Tensor, factor: float, reduces_now: bool) -> None:
        self._open()
        # Dividing before the sum gives the average on any vendor, and keeps fp16 from overflowing.
        factor /= self._transport.ranks
        if not (
            reduces_now and self._reduces_terms and self._local.hold(position, gradient, factor)
        ):
            self._local.add(position, gradient, factor)
        self.used.add(position)

    def _open(self) -> None:
        """Make the local gradient ready to be added to, or to be reduced."""
        self.flat.model.parking.bring_back(State.lp_grads)
        self.finish_reducing()
        if self.keeps_whole and self.is_reduced and not self._local:
            self._local.resume_from(self.flat.layout.part(self._transport.grid.part))

    def agree_to_reduce(self, *, may_put_off: bool) -> bool:
        return self._transport.agree(
            Kind.REDUCE, self._about, self._number, -self.flat.order, may_go_alone=may_put_off
        )

    @torch.no_grad()
    def serve(self) -> None:
        """Another rank has gradients. This one adds those that it has, and zeros."""
        self.start_reducing()
        self.finish_reducing()

    def start_reducing(self) -> None:
        self._open()
        name, transport, self._totals = self.flat.name, self._transport, None
        if is_direct := self.keeps_whole or self._can_receive_reduction():
            result = self._shard_in_memory
        else:
            self.whole.allocate()
            result = self.whole.tensor[self.flat.owned]
        if self._reduces_terms:
            totals = transport.reduce_terms(name, result, self._local.take_terms())
            self._reduction, self._totals = (DONE, result), totals if is_direct else None
        else:
            self._reduction = transport.reduce(name, result, self._local.take_whole()), result

    def finish_reducing(self) -> None:
        if self._reduction is None:
            return
        (handle, result), self._reduction = self._reduction, None
        handle.wait()
        if not self.keeps_whole:
            self._absorb(result)
        self.history.append(())

    def _can_receive_reduction(self) -> bool:
        return not self.is_reduced and self.shard.dtype == self.whole.dtype

    def _absorb(self, result: torch.Tensor) -> None:
        """Add a reduction's result to the shard, and free the whole buffer."""
        if result is not self.shard and self.is_reduced:
            # Once something accumulates, the shard widens, and it stays wide.
            self.shard = self._shard_in_memory.to(self._accumulation_dtype).add_(result)
        elif result is not self.shard:
            self._shard_in_memory.copy_(result)
        self.whole.free()

    def _new_shard(self, dtype: torch.dtype) -> Store:
        flat = self.flat
        return self._tiers.optimizer.allocate(flat.places.optimizer, len(flat.shard), dtype)

    @property
    def _shard_in_memory(self) -> torch.Tensor:
        assert isinstance(self.shard, torch.Tensor)
        return self.shard

    def totals_on_host(self) -> torch.Tensor | None:
        """What the norm op would give for the shard, if the host has worked that out already."""
        return self._totals

    def gradient_of(self, position: int) -> LocalSlice:
        """This rank's share of what has been reduced. It is still scaled as the loss was."""
        self._totals = None  # the caller may write
        return LocalSlice(self.flat.layout.segments[position], self.flat.owned, [self.shard])

    def own_part(self) -> torch.Tensor:
        """The part of the reduced gradient that this rank, and no other, counts in the norm."""
        return self.shard[self.flat.layout.part(self._transport.rank if self.flat.owns_all else 0)]

    @torch.no_grad()
    def discard(self, positions: set[int]) -> None:
        if len(positions) == len(self.whole.views):
            return self.clear()
        self.finish_reducing()
        self.used -= positions
        self._local.zero(positions)
        if self.is_reduced:
            for share in map(self.gradient_of, positions):
                share.write(share.span.start, torch.zeros_like(share.read()))
            self.history.append(tuple(sorted(positions)))
        return None

    def clear(self) -> None:
        self.finish_reducing()
        self.used.clear()
        self._local.clear()
        self.history.clear()
        if not self.keeps_whole:
            self.whole.free()
