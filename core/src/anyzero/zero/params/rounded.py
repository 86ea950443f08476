"""Flats whose weights are gathered encoded, so that the model sees them rounded.

The shard stays exact, and only the whole buffer has rounded values. They are the same on every
rank, the shard's owner included, and by whichever way they came.
"""

import logging
from collections import Counter

import torch

from anyzero.hal.collectives import DONE, Handle
from anyzero.mesh.shard_group import ShardGroup
from anyzero.zero.encoded.gather import round_in_place, start_gather
from anyzero.zero.offload import arrays
from anyzero.zero.params.buffer import WholeBuffer
from anyzero.zero.params.flat import COMPARISONS, Flat, FlatContext, have_same_bytes
from anyzero.zero.params.gathered import GatheredFlat
from anyzero.zero.params.resident import ResidentFlat
from anyzero.zero.plan.blueprint import FlatPlan
from anyzero.zero.plan.encodings import WEIGHTS

_EDITS_AGAIN = (
    "%s is written to again and again while it holds the rounded weights of "
    "zero_quantized_weights. Each value that is changed replaces the exact one, so small updates "
    "of it may be lost. Edit it with safe_get_full_fp32_param and safe_set_full_fp32_param, or "
    "switch that key off."
)


class _RoundedFlat(Flat):
    """What both kinds have in common: edits of the rounded values reach the exact ones.

    Only what has been changed is taken, so a value that was merely read or written back keeps its
    digits.
    """

    _shown: torch.Tensor | None = None
    """The partition as the whole buffer was last known to have it, if that has been worked out."""

    def __init__(
        self, plan: FlatPlan, group: ShardGroup, context: FlatContext, whole: WholeBuffer
    ) -> None:
        self._comparisons, self._edits = Counter[int](), Counter[int]()
        super().__init__(plan, group, context, whole)

    def _shown_partition(self) -> torch.Tensor:
        if self._shown is None:
            with torch.inference_mode(False):
                exact = arrays.read_into(self._empty.new_empty(len(self.partition)), self.partition)
                self._shown = round_in_place(self._transport.codec, exact, WEIGHTS)
        return self._shown

    def _write_partition(self, position: int, values: torch.Tensor) -> None:
        segment, values = self.layout.segments[position], values.reshape(-1)
        in_parameter, in_partition = segment.overlap(self._partition_range)
        if not self.whole.is_allocated or in_partition.start == in_partition.stop:
            super()._write_partition(position, values)
            return
        shown = self._shown_partition()[in_partition]
        written = values[in_parameter].to(shown)
        if self._is_unsharded and position not in self._summons:  # or they come from exact ones
            values = values.to(shown, copy=True)
            exact = self.partition[in_partition].to(shown.device)
            values[in_parameter] = torch.where(_changed(written, shown), written, exact)
        shown.copy_(written)
        super()._write_partition(position, values)

    def _adopt(self, position: int) -> None:
        self._count_edit(position, self.parameters[position].detach())
        super()._adopt(position)

    def _count_edit(self, position: int, values: torch.Tensor) -> None:
        """Warn if it is not the first. Only the first few are checked, since the host must wait."""
        if self._comparisons[position] == 2 * COMPARISONS:
            return
        self._comparisons[position] += 1
        self.wait_for_update()
        segment = self.layout.segments[position]
        in_parameter, in_partition = segment.overlap(self._partition_range)
        shown = self._shown_partition()[in_partition]
        if not have_same_bytes(shown, values.reshape(-1)[in_parameter].contiguous()):
            self._edits[position] += 1
            if self._edits[position] == 2:  # logged, since only this rank may know of it
                logging.getLogger("anyzero").warning(_EDITS_AGAIN, segment.name)


class RoundedGatheredFlat(_RoundedFlat, GatheredFlat):
    """A flat of stage 3 that is encoded for each gather."""

    def free(self, backward_is_due: bool) -> None:
        super().free(backward_is_due)
        self._shown = None

    def gather_updates(self) -> None:
        """The rest of a replicated partition arrives rounded. Rounding it again changes nothing."""
        self.wait_for_update()
        if (across := self.group.across) and not self.plan.is_absent:
            partition, shard = self.partition[:], self.shard[:]
            self._gathering = start_gather(
                self._transport, self.name, partition, shard, across, WEIGHTS, keeps_own=True
            )

    def borrow_exact(self, position: int) -> torch.Tensor | None:
        """One parameter's weights as their shards have them, in host memory. One rank may ask.

        `None` if the other ranks cannot lend theirs while their programs run.
        """
        if not self._transport.accelerator.is_thread_safe():
            return None
        self.wait_for_update()
        self.adopt_edits()
        segment, group, size = self.layout.segments[position], self.group, self.layout.shard_size
        values = torch.empty(segment.shape, dtype=self.dtype, device="cpu")
        for index in self.layout.shards_of(segment):
            partition = torch.empty(len(self.partition), dtype=self.dtype, device="cpu")
            if index == group.shard_index:
                arrays.read_into(partition, self.partition)
            else:
                owner = group.ranks.members[group.rank_with(index)]
                self._transport.agreement.borrow(self._number, self._about, {owner: partition})
            in_parameter, in_shard = segment.overlap(self.layout.shard(index))
            values.view(-1)[in_parameter] = partition[index * size % len(partition) :][in_shard]
        return values

    def _begin_gather(self) -> None:
        self._shown = None
        super()._begin_gather()

    def _gather_into(self, whole: torch.Tensor) -> Handle:
        if self.plan.is_absent:
            return DONE
        own = whole[self._partition_range] if self.is_offloaded else self.partition[:]
        return start_gather(self._transport, self.name, whole, own, self.group.within, WEIGHTS)

    def _borrow(self) -> None:
        super()._borrow()
        round_in_place(self._transport.codec, self.whole.tensor, WEIGHTS)
        self._shown = None

    def _partition_on_device(self) -> torch.Tensor:
        return self._shown_partition()


class RoundedResidentFlat(_RoundedFlat, ResidentFlat):
    """A flat of stage 1 or 2 that is encoded for the gather after each step.

    Its parameters hold rounded values between steps too, so it needs `allow_rounded_parameters`.
    Unlike another resident flat's, its shard has memory of its own.
    """

    @property
    def other_views(self) -> int:
        return self.whole.outside_views - len(self.parameters)

    @torch.no_grad()
    def commit_edits(self) -> None:
        Flat.commit_edits(self)
        own = self.whole.tensor[self._partition_range]
        if self._comparisons_left and not self._has_aliases:
            self._comparisons_left -= 1
            known = self._shown
            self._has_aliases = not have_same_bytes(own, self._shown_partition())
            self._shown = known  # or every flat would keep its copy through the step
        if self._has_aliases:
            for position in self._following():
                self._count_edit(position, self.whole.views[position])
                self._write_partition(position, self.whole.views[position])

    def gather_updates(self) -> None:
        self.wait_for_update()
        self._shown = None
        if not self.plan.is_absent:
            whole, own = self.whole.tensor, self.shard[:]
            self._gathering = start_gather(
                self._transport, self.name, whole, own, self.group.ranks, WEIGHTS
            )

    def _new_partition(self, initial: torch.Tensor) -> torch.Tensor:
        exact = super()._new_partition(initial).clone()
        round_in_place(self._transport.codec, self.whole.tensor, WEIGHTS)
        return exact


def _changed(written: torch.Tensor, shown: torch.Tensor) -> torch.Tensor:
    """Which values to take. They start at a block's first.

    A block that has mostly been changed is taken whole. Otherwise `zero_()` would spare the small
    weights that were shown as zeros.
    """

    def by_block(flags: torch.Tensor) -> torch.Tensor:
        padded = flags.new_zeros(-(-len(flags) // WEIGHTS.block_size), WEIGHTS.block_size)
        padded.view(-1)[: len(flags)] = flags
        return padded

    changed, nonzero = by_block(written != shown), by_block(shown != 0)
    changed |= 2 * (changed & nonzero).sum(1, keepdim=True) > nonzero.sum(1, keepdim=True)
    return changed.view(-1)[: len(written)]
