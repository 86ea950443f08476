"""A flat of frozen weights that are kept, and gathered, as the block codec's records."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from anyzero._torch_private import version
from anyzero.errors import AnyzeroError
from anyzero.hal.ops.codec import BlockFormat
from anyzero.mesh.shard_group import ShardGroup
from anyzero.zero.offload.arrays import Array, EncodedArray
from anyzero.zero.params.buffer import WholeBuffer
from anyzero.zero.params.encoded_weight import array_of, give_up_records
from anyzero.zero.params.flat import Flat, FlatContext
from anyzero.zero.params.lost_change import warn_if_mostly_lost
from anyzero.zero.params.write_tracker import WriteTracker
from anyzero.zero.plan.blueprint import FlatPlan
from anyzero.zero.records import codec_for, decode, encode

MakeFlat = Callable[[FlatPlan, ShardGroup, FlatContext], Flat]


@dataclass(frozen=True)
class EarlierRecords:
    """The `earlier_values` of a weight that is encoded already.

    A new flat of the same format takes the records themselves, so no weight is rounded twice.
    """

    read: Callable[[], torch.Tensor]
    format: BlockFormat
    shape: torch.Size
    dtype: torch.dtype

    def __call__(self) -> torch.Tensor:
        return decode(self.read(), self.format, self.shape.numel(), self.dtype).view(self.shape)


class EncodedFlat(Flat):
    """A flat that is made whole by decoding.

    Its `records` are another flat, of bytes. That one is gathered, mapped, borrowed, offloaded or
    resident as any flat is, so every rank decodes the same bytes, however they came.
    """

    def __init__(
        self, plan: FlatPlan, group: ShardGroup, context: FlatContext, make_flat: MakeFlat
    ) -> None:
        assert plan.format is not None
        self.format, self._make_flat, self._is_decoded = plan.format, make_flat, False
        self._aliases: dict[int, WriteTracker] = {}
        for parameter in plan.parameters:
            _take_own_records(parameter, context)
        self._earlier = [context.earlier_values.get(p) for p in plan.parameters]
        whole = WholeBuffer(plan.layout, plan.dtype, context.transport.device, context.pool)
        super().__init__(plan, group, context, whole)
        self.shard = self.master = EncodedArray(self.records.shard, self.format, self.dtype)
        if plan.keeps_whole:
            self.partition = EncodedArray(self.records.whole.tensor, self.format, self.dtype)
            self._partition_range = slice(0, self.layout.size)

    def _new_partition(self, initial: torch.Tensor) -> Array:
        plan, holders = self.plan.as_stored(), []
        for segment in self.layout.segments:
            holders.append(nn.Parameter(initial.new_empty(0, dtype=torch.uint8), False))
            read: Callable[[], torch.Tensor] = partial(encode, segment.view(initial), self.format)
            earlier = self._earlier.pop(0)
            if isinstance(earlier, EarlierRecords) and earlier.format == self.format:
                read = earlier.read
            self.context.earlier_values[holders[-1]] = read
        self.records = self._make_flat(replace(plan, parameters=holders), self.group, self.context)
        return EncodedArray(self.records.partition, self.format, self.dtype)

    def hand_over(self, position: int) -> EarlierRecords:
        """For the flat that takes the parameter next. Reading it is collective."""
        read, shape = (
            partial(self.records.exact_values, position),
            self.layout.segments[position].shape,
        )
        return EarlierRecords(read, self.format, shape, self.dtype)

    @torch.inference_mode(False)
    def decode_alone(self, position: int) -> torch.Tensor:
        """A whole copy of one parameter, if the plan `keeps_whole`."""
        segment = self.layout.segments[position]
        return self.partition[segment.start : segment.stop].view(segment.shape)

    # ---- Unsharding and resharding ---------------------------------------------------------------

    def start_gather(self, *, needed: bool = False) -> None:
        if not (self._is_decoded or self.is_summoned):
            self.records.start_gather(needed=needed)

    def wait_for_gather(self) -> None:
        self.records.wait_for_gather()

    def unshard(self) -> None:
        if not (self._is_decoded or self.is_summoned):
            self.start_gather(needed=True)
            self.wait_for_gather()
            self.whole.allocate()
            whole = self.whole.tensor
            codec_for(whole).decode(self.records.whole.tensor.to(whole.device), whole, self.format)
            self._free_records()
            self._is_decoded = True
        super().unshard()

    def free(self, backward_is_due: bool) -> None:
        self._free_records()
        self._is_decoded = False
        if not backward_is_due and self.whole.outside_views:  # so they are not autograd's
            self.whole.protect_views()
        self.whole.free()

    def gather_updates(self) -> None:
        self.records.gather_updates()

    def _free_records(self) -> None:
        if not self.records.resident:
            self.records.free(backward_is_due=False)

    # ---- The user's own edits --------------------------------------------------------------------

    def note_alias(self, position: int, alias: torch.Tensor) -> None:
        if position in self._summons:
            super().note_alias(position, alias)
        elif self._is_unsharded:
            tracker = WriteTracker(self.parameters[position])
            self._aliases.setdefault(position, tracker).add(alias)

    def adopt_edits(self) -> None:
        """Refuse them. To round a weight again in each forward would wear it down, unseen."""
        if not self._is_unsharded or (not self._aliases and self._is_untouched()):
            return
        for position in self._following():
            parameter, tracker = self.parameters[position], self._aliases.get(position)
            is_moved = parameter.data_ptr() != self.whole.views[position].data_ptr()
            is_written = version(parameter) != self._versions[position]
            if is_moved or is_written or (tracker and tracker.was_written):
                raise AnyzeroError(
                    f"{self.layout.segments[position].name} is kept quantised, and was written to "
                    "while the model ran. Write to it inside `with anyzero.zero.GatheredParameters"
                    "(parameters, modifier_rank=0):`, or do not quantise this model."
                )
        self._aliases.clear()

    @torch.no_grad()
    def overwrite(self, position: int, values: torch.Tensor) -> None:
        segment = self.layout.segments[position]
        if position in self.resized or values.shape != segment.shape:
            super().overwrite(position, values)
            return
        self._free_records()  # any that have been gathered or read ahead would be out of date
        values = values.to(self._transport.device, self.dtype, copy=True)
        in_parameter, in_partition = segment.overlap(self._partition_range)
        before = self.partition[in_partition].to(values.device)
        super().overwrite(position, values)
        if self.whole.is_allocated:
            view = self.whole.views[position].view(-1)
            codec_for(view).decode(encode(values, self.format), view, self.format)
        self._versions[position] = version(self.parameters[position])
        self._aliases.pop(position, None)
        after = self.partition[in_partition].to(values.device)
        warn_if_mostly_lost(before, values.reshape(-1)[in_parameter], after)


def _take_own_records(parameter: nn.Parameter, context: FlatContext) -> None:
    if (array := array_of(parameter)) is not None:
        read = partial(array.records[:].to, context.transport.device)
        earlier = EarlierRecords(read, array.format, parameter.shape, array.dtype)
        context.earlier_values[parameter] = earlier
        give_up_records(parameter)
