"""A flat's gradient, on its way from the parameters to this rank's shard."""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import torch

from anyzero._torch_private import COUNTS_STORAGE_USERS
from anyzero.hal.collectives import DONE, Handle
from anyzero.hal.ops.checks import FLOATS
from anyzero.zero.agreement.interface import Request, RequestKind
from anyzero.zero.encoded.feedback import FedBackError
from anyzero.zero.offload.arrays import Array, fill, write
from anyzero.zero.offload.places import Place
from anyzero.zero.offload.state_offloader import State
from anyzero.zero.params.buffer import WholeBuffer
from anyzero.zero.params.flat import Flat
from anyzero.zero.params.local_slice import LocalSlice
from anyzero.zero.reduce.local import LocalGradient
from anyzero.zero.reduce.rounded import rounded_reduction
from anyzero.zero.reduce.rows import RowReduction


class Snapshot(NamedTuple):
    """A flat's gradient as it was between two backward passes. The values are in host memory."""

    values: torch.Tensor | None
    local: set[int]
    coalesced: dict[int, torch.Tensor]
    used: set[int]
    history: list[tuple[int, ...]]


class FlatGradient:
    """The gradient of one flat. It owns this rank's `shard` of the sum over the ranks.

    Gradients are added to a local one, and reducing that adds it to the shard. Either may happen
    any number of times, in any order, so nothing needs to count uses.
    """

    def __init__(self, flat: Flat) -> None:
        policy, transport = flat.context.policy, flat.context.transport
        self.flat, self._tiers, self._transport = flat, flat.tiers, transport
        dtype = policy.reduction_dtype(flat.dtype)
        self.whole = WholeBuffer(flat.layout, dtype, transport.device, flat.context.pool)
        self.keeps_whole = not policy.shards_gradients
        self.shard: Array
        if self.keeps_whole:
            self.whole.allocate()
            self.shard = self.whole.tensor if flat.owns_all else self.whole.tensor[flat.shard_range]
        else:
            self.shard = self._new_shard(policy.gradient_shard_dtype(flat.dtype))
        self._own_views = self.whole.outside_views
        is_unshared = flat.group.ranks.size == 1 < transport.mesh.size and not flat.group.summed
        is_on_device = flat.places.optimizer is Place.DEVICE
        self._may_release = self.keeps_whole and is_unshared and is_on_device
        self.used: set[int] = set()
        """The positions that have had a gradient on this rank since the last step."""
        self.history: list[tuple[int, ...]] = []
        """What has changed the shard since it was cleared: a reduction, or positions discarded."""
        self._local = LocalGradient(flat.layout, self.whole)
        self.coalesced: dict[int, torch.Tensor] = {}
        """This rank's sums, by position, that become local gradients at the next reduction."""
        self._is_expected = False
        """Whether other ranks will reduce it, so that this one must, if only with zeros."""
        self._rounded = rounded_reduction(flat)
        self.errors: list[FedBackError] = self._rounded.errors if self._rounded else []
        """What rounding has taken from this rank's gradients. The step commits the new ones."""
        can_reduce_terms = not self._rounded and transport.can_reduce_terms(flat.group)
        self._reduces_terms = can_reduce_terms and dtype in FLOATS and not flat.owns_all
        # The host has no launches to save, and copies a gradient best while it is in the cache.
        self._copies_together = not policy.device_is_host and not self._reduces_terms
        self.rows: RowReduction | None = None
        """What reduces it in the transport's place, if it has embeddings with sparse gradients."""
        self._reduction: tuple[Handle, torch.Tensor] | None = None
        self._totals: torch.Tensor | None = None
        self._served_aside = deque[torch.Tensor]()
        """This rank's shares of the sums to which it added only zeros. They are in host memory."""
        about = f"a reduction of the gradients of {flat.name}"
        number = transport.agreement.enrol(self)
        self._request = Request(RequestKind.REDUCE, about, number, -flat.order, may_go_alone=True)
        self._accumulation_dtype = policy.accumulation_dtype(dtype)

    @property
    def is_reduced(self) -> bool:
        """Whether the shard has been given a value since the last step."""
        return bool(self.history)

    @property
    def has_unreduced(self) -> bool:
        return bool(self._local or self.coalesced or self._is_expected)

    @property
    def gains_by_waiting(self) -> bool:
        """Whether to add up before reducing saves any transfer. If not, it only takes memory."""
        group, is_offloaded = self.flat.group, self.flat.places.optimizer is not Place.DEVICE
        return self.keeps_whole or is_offloaded or group.ranks.size > 1 or bool(group.summed)

    @property
    def needs_buffer(self) -> bool:
        """Whether a reduction would allocate the whole buffer, beside the tensors that are held."""
        return (self._copies_together or bool(self.coalesced)) and not self.whole.is_allocated

    def add(self, position: int, gradient: torch.Tensor, factor: float, reduces_now: bool) -> None:
        """The tensor may be held, and so must not change, until `copy_held` or a reduction."""
        local = self._local
        if not local:
            self._open()
        # Dividing before the sum gives the average on any vendor, and keeps fp16 from overflowing.
        factor /= self.flat.group.divisor
        may_hold = self._copies_together or (
            reduces_now and self._reduces_terms and local.can_be_term(position, gradient)
        )
        if not (may_hold and local.hold(position, gradient, factor)):
            self._open()
            local.add(position, gradient, factor)
        self.used.add(position)

    def coalesce(self, position: int, gradient: torch.Tensor, factor: float) -> None:
        """Add it up on this rank, as exactly as the shard would, until the next reduction."""
        factor /= self.flat.group.divisor
        if position in self.coalesced:
            self.coalesced[position].add_(gradient, alpha=factor)
        else:
            dtype = torch.promote_types(self._accumulation_dtype, gradient.dtype)
            self.coalesced[position] = gradient.to(dtype, copy=True).mul_(factor)
        self.used.add(position)

    def add_product(
        self, position: int, left: torch.Tensor, right: torch.Tensor, factor: float
    ) -> bool:
        """Add `left @ right` to this rank's sum with no tensor in between, or return False."""
        factor /= self.flat.group.divisor
        total = self.whole.views[position] if self.keeps_whole else self.coalesced.get(position)
        if total is None or not total.dtype == left.dtype == right.dtype:
            return False
        if self.keeps_whole:
            self._open()
            self._local.add_product(position, left, right, factor)
        else:
            total.addmm_(left, right, alpha=factor)
        self.used.add(position)
        return True

    def expect_reduction(self) -> None:
        """Count as unreduced, unless it has been reduced or this rank has none of its values."""
        self._is_expected = not self.is_reduced and any(
            segment.shape.numel() for segment in self.flat.layout.segments
        )

    def copy_held(self) -> None:
        """Let go of the tensors that were added, since no reduction is about to take them."""
        if self._local.held:
            self._open()
            self._local.copy_held()

    def _open(self) -> None:
        """Make the local gradient ready to be added to, or to be reduced."""
        self._finish_transfers()
        if self.keeps_whole and self.is_reduced and not self._local:
            self._local.resume_from(self._share_of_the_sum())

    def _finish_transfers(self) -> None:
        self.flat.context.offloader.reload(State.lp_grads)
        self.finish_reducing()
        if self._may_release:
            self.whole.allocate()

    def _share_of_the_sum(self) -> slice:
        """The part of the reduced gradient that this rank, and no other, adds to the next sum."""
        group = self.flat.group
        if group.summed and group.summed.rank != 0:
            return slice(0, 0)
        return self.flat.layout.shard(group.shard_index)

    def ask_to_reduce(self, *, may_put_off: bool) -> bool:
        """Start a reduction with the other ranks. False if it has to be put off."""
        request = self._request if may_put_off else self._request._replace(may_go_alone=False)
        return self._transport.ask(request, self.start_reducing)

    @torch.no_grad()
    def serve(self) -> None:
        """Another rank has gradients. This one adds those that it has, and zeros."""
        self.start_reducing()
        self.finish_reducing()

    def serve_aside(self) -> None:
        """Add only zeros, since the program's thread may be using the local gradient."""
        flat, transport = self.flat, self._transport
        with transport.aside("serving"):
            whole = torch.zeros(flat.layout.size, dtype=self.whole.dtype, device=transport.device)
            result = whole if flat.owns_all else whole[flat.shard_range]
            if self._reduces_terms:
                transport.reduce_terms(flat.name, result, [], flat.group)
            else:
                self._start_sum(result, whole, is_aside=True).wait()
            self._served_aside.append(whole[self._share_of_the_sum()].to("cpu", copy=True))

    @torch.no_grad()
    def take_in(self) -> None:
        """Make what was served aside a local gradient, which the next reduction brings back."""
        while self._served_aside:
            self._open()
            whole = torch.zeros(self.flat.layout.size, dtype=self.whole.dtype, device="cpu")
            whole[self._share_of_the_sum()] = self._served_aside.popleft()
            whole = whole.to(self._transport.device)
            for position, segment in enumerate(self.flat.layout.segments):
                self._local.add(position, segment.view(whole), 1.0)
            if not (self.keeps_whole or self.is_reduced):
                fill(self.shard, slice(0, len(self.shard)), 0)
            self.history.append(())
            self._totals = None

    @torch.no_grad()
    def make_up(self) -> None:
        self.take_in()
        if self.has_unreduced:
            self.ask_to_reduce(may_put_off=False)
            self.finish_reducing()

    def start_reducing(self) -> None:
        self.take_in()
        self._open()
        while self.coalesced:
            self._local.add(*self.coalesced.popitem(), 1.0)
        name, group, transport = self.flat.name, self.flat.group, self._transport
        self._totals, self._is_expected = None, False
        if is_direct := self.keeps_whole or self._can_receive_reduction():
            result = self._shard_in_memory
        else:
            self.whole.allocate()
            result = self.whole.tensor[self.flat.shard_range]
        if self._reduces_terms:
            totals = transport.reduce_terms(name, result, self._local.take_terms(), group)
            self._reduction, self._totals = (DONE, result), totals if is_direct else None
        else:
            self._reduction = self._start_sum(result, self._local.take_whole()), result

    def _start_sum(
        self, result: torch.Tensor, whole: torch.Tensor, *, is_aside: bool = False
    ) -> Handle:
        flat = self.flat
        if self.rows:
            return self.rows.reduce(flat.name, result, whole, flat.group, may_resume=is_aside)
        if self._rounded:
            return self._rounded.start(flat.name, result, whole, feeds_back=not is_aside)
        return self._transport.reduce(flat.name, result, whole, flat.group)

    def take_unreduced(self) -> torch.Tensor:
        """This rank's term of a sum that the step makes by itself. It is the whole buffer."""
        self._open()
        return self._local.take_whole()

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

    def _new_shard(self, dtype: torch.dtype) -> Array:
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
        if self._may_release:
            self.whole.allocate()
        return LocalSlice(self.flat.layout.segments[position], self.flat.shard_range, [self.shard])

    def overwrite(self, position: int, values: torch.Tensor) -> None:
        """Replace one parameter's reduced gradient by whole `values`. Collective."""
        if not self.is_reduced:
            self.serve()
        self.gradient_of(position).write_share_of(values)
        self.used.add(position)

    def replace(self, given: Mapping[int, torch.Tensor | None], loss_scale: float) -> None:
        """Give those positions the average of the ranks' whole, unscaled values, or no gradient."""
        group = self.flat.group
        ranks = group.ranks.size * (group.summed.size if group.summed else 1)
        self.discard(set(given))
        for position, values in given.items():
            if values is not None:
                values = values.detach().to_dense().to(self._transport.device)
                # Scaled first, or small fp32 values would vanish on their way into fp16.
                values = values * loss_scale if loss_scale != 1 else values
                self.add(position, values, group.divisor / ranks, reduces_now=False)
        self.copy_held()

    def snapshot(self) -> Snapshot:
        self.copy_held()
        self._finish_transfers()
        values, local = None, set(self._local.copied)
        coalesced = {p: total.to("cpu", copy=True) for p, total in self.coalesced.items()}
        if not self.keeps_whole:  # so the whole buffer, which has the local gradient, is not kept
            while local:
                view = self.whole.views[position := local.pop()]
                own = view.to("cpu", self._accumulation_dtype)
                coalesced[position] = own + coalesced.get(position, 0)
        if self.is_reduced or local:
            values = self._accumulated[:].to("cpu", copy=True)
        return Snapshot(values, local, coalesced, set(self.used), list(self.history))

    def roll_back(self, snapshot: Snapshot) -> None:
        self._finish_transfers()
        self.clear()
        if snapshot.values is not None:
            write(self._accumulated, 0, snapshot.values)
        self._local.restore(snapshot.local)
        device = self._transport.device
        self.coalesced = {p: total.to(device) for p, total in snapshot.coalesced.items()}
        self.used, self.history, self._totals = set(snapshot.used), list(snapshot.history), None

    @property
    def _accumulated(self) -> Array:
        """Where gradients add up between backward passes."""
        return self.whole.tensor if self.keeps_whole else self.shard

    def values_for_norm(self) -> torch.Tensor:
        """The part of the reduced gradient that no other rank of the shard group measures."""
        flat = self.flat
        return self.shard[flat.layout.shard(flat.group.shard_index if flat.owns_all else 0)]

    @torch.no_grad()
    def discard(self, positions: set[int]) -> None:
        if len(positions) == len(self.whole.views):
            self.clear()
            return
        self.take_in()
        self.finish_reducing()
        self.copy_held()
        self.used -= positions
        self._local.zero(positions)
        for position in positions:
            self.coalesced.pop(position, None)
        if self.is_reduced:
            for local in map(self.gradient_of, positions):
                local.write(local.span.start, torch.zeros_like(local.read()))
            self.history.append(tuple(sorted(positions)))

    def clear(self) -> None:
        self.finish_reducing()
        self._served_aside.clear()
        self.used.clear()
        self._local.clear()
        self.coalesced.clear()
        self.history.clear()
        self._is_expected = False
        for error in self.errors:
            error.discard()
        if not self.keeps_whole:
            self.whole.free()

    def release(self) -> None:
        """Leave a cleared gradient's memory to the activations, until backward comes to this flat.

        It does so where the model is split and no other rank shares the flat, so that no transfer
        can be using the memory. A view that the script still holds keeps it too.
        """
        may_release = self._may_release and COUNTS_STORAGE_USERS
        if may_release and self.whole.outside_views <= self._own_views:
            self.whole.discard()
