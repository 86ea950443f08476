"""A flat whose weights stay whole."""

import torch

from anyzero.zero.params.flat import COMPARISONS, Flat, have_same_bytes


class ResidentFlat(Flat):
    """A flat whose weights stay whole: any below stage 3, and the small parameters' at stage 3."""

    _has_aliases = False
    _comparisons_left = COMPARISONS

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

    def gather_updates(self) -> None:
        if not self.owns_all:
            super().gather_updates()
            self.wait_for_gather()
            whole, own = self.whole.tensor, self.whole.tensor[self._partition_range]
            self._gathering = self._transport.gather(self.name, whole, own, self.group.within)
