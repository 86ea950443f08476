"""A flat whose weights stay whole."""

from collections.abc import Callable

import torch

from anyzero.hal.collectives import Handle
from anyzero.zero.params.flat import COMPARISONS, Flat, have_same_bytes


class ResidentFlat(Flat):
    """A flat whose weights stay whole: any below stage 3, and the small parameters' at stage 3."""

    _has_aliases = False
    _comparisons_left = COMPARISONS

    @property
    def other_views(self) -> int:
        """How many tensors view its memory, besides its parameters, partition and shard."""
        own = len(self.parameters) + 1 + (self.shard is not self.partition)
        return self.whole.outside_views - own

    def note_alias(self, position: int, alias: torch.Tensor) -> None:
        self._has_aliases = True  # for good, since the script may keep the alias

    @torch.no_grad()
    def commit_edits(self) -> None:
        super().commit_edits()
        if self.master is self.shard:
            return
        if self._comparisons_left and not self._has_aliases:
            self._comparisons_left -= 1
            self._has_aliases = not have_same_bytes(self.shard[:], self.master[:].to(self.dtype))
        if self._has_aliases:
            self._update_master(slice(0, len(self.shard)), self.shard[:])

    def _new_partition(self, initial: torch.Tensor) -> torch.Tensor:
        self.whole.allocate()
        return self.whole.tensor.copy_(initial)[self._partition_range]

    def start_gather(self, *, needed: bool = False) -> None: ...

    def wait_for_update(self) -> None:
        super().wait_for_update()
        self.wait_for_gather()  # which is in place, and so counts as a write to the shard

    def gather_updates(self) -> None:
        if self.owns_all or self.plan.is_absent:
            return
        if self.group.ranks.size == 1:  # the shard is all of it
            self._gathering = self.update
            return
        super().gather_updates()
        self.wait_for_gather()
        whole, own = self.whole.tensor, self.whole.tensor[self._partition_range]
        self._gathering = self._transport.gather(self.name, whole, own, self.group.within)

    def put_off_wait(self, hand_over: Callable[[Handle], Handle]) -> None:
        """Give away the handle of `gather_updates`, in exchange for one that is to be waited on."""
        self._gathering = hand_over(self._gathering)
