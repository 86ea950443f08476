"""A flat that is read where it lies, in shared memory."""

import torch

from anyzero.hal.collectives import SharedBuffer
from anyzero.mesh.shard_group import ShardGroup
from anyzero.zero.params import placeholder
from anyzero.zero.params.buffer import MappedBuffer
from anyzero.zero.params.flat import Flat, FlatContext
from anyzero.zero.plan.blueprint import FlatPlan


class MappedFlat(Flat):
    """A flat whose partitions lie side by side in shared memory, so it is whole without a copy.

    Other ranks may read the partition at any time, except inside `Transport.together`, so it is
    written only there. The model's own edits stay in this rank's view until they are committed.
    """

    def __init__(
        self, plan: FlatPlan, group: ShardGroup, context: FlatContext, shared: SharedBuffer
    ) -> None:
        self._shared = shared
        whole = MappedBuffer(plan.layout, plan.dtype, context.transport.device, shared)
        super().__init__(plan, group, context, whole)

    def _new_partition(self, initial: torch.Tensor) -> torch.Tensor:
        return self._shared.part.view(self.dtype).copy_(initial[self._partition_range])

    def start_gather(self, *, needed: bool = False) -> None:
        self.whole.allocate()

    @torch.no_grad()
    def commit_edits(self) -> None:
        super().commit_edits()
        if self._shared.has_private_writes():
            view = self._view()
            for position, segment in enumerate(self.layout.segments):
                self._write_partition(position, segment.view(view))
            self._shared.drop_private_writes()

    @torch.no_grad()
    def overwrite(self, position: int, values: torch.Tensor) -> None:
        super().overwrite(position, values)
        if self._shared.has_private_writes():  # which would hide the new values
            self.layout.segments[position].view(self._view()).copy_(values)

    @torch.no_grad()
    def _adopt(self, position: int) -> None:
        parameter, view = self.parameters[position], self.whole.views[position]
        if not parameter.is_set_to(view):
            placeholder.set_values(parameter, view.copy_(parameter.clone()))

    def _view(self) -> torch.Tensor:
        return self._shared.whole().view(self.dtype)
