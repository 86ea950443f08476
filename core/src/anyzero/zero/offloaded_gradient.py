"""A gradient whose shard is in host memory or a file. It leaves the device during backward."""

from functools import partial

import torch

from anyzero.hal.ops.checks import FLOATS
from anyzero.zero.offload.staging import spans
from anyzero.zero.offload.store import in_host_memory, read_into, write
from anyzero.zero.params.local_slice import LocalSlice
from anyzero.zero.reduce.gradient import FlatGradient


class OffloadedGradient(FlatGradient):
    """A courier adds each reduction to the shard, and takes its norm while it has it in hand."""

    _is_leaving = False

    def totals_on_host(self) -> torch.Tensor:
        self._finish_leaving()
        if self._totals is None:
            self._totals = torch.zeros(2, dtype=torch.float32, device="cpu")
            with self._tiers.putting_off_failure():
                for span in spans(len(self.shard)):
                    self._measure(self.shard[span], self._totals)
        return self._totals

    def gradient_of(self, position: int) -> LocalSlice:
        self._finish_leaving()
        return super().gradient_of(position)

    def clear(self) -> None:
        self.finish_reducing()
        self._finish_leaving()
        super().clear()

    def _open(self) -> None:
        self.finish_reducing()
        self._finish_leaving()
        super()._open()

    def _can_receive_reduction(self) -> bool:
        return False

    def _absorb(self, result: torch.Tensor) -> None:
        self._totals = torch.zeros(2, dtype=torch.float32, device="cpu")
        self._tiers.depart(
            partial(self._add, result, self.is_reduced, self._totals), self._has_left
        )
        self._is_leaving = True

    def _has_left(self) -> None:
        self._is_leaving = False
        self.whole.free()

    def _finish_leaving(self) -> None:
        if self._is_leaving:
            self._tiers.finish_departure()

    def _add(self, result: torch.Tensor, accumulates: bool, totals: torch.Tensor) -> None:
        tier, before = self._tiers.optimizer, self.shard
        if accumulates and before.dtype != self._accumulation_dtype:
            self.shard = self._new_shard(self._accumulation_dtype)
        in_place = in_host_memory(self.shard)
        for span in spans(len(result)):
            new = result[span]
            total = (
                self.shard[span]
                if in_place
                else tier.staging.second.take(len(new), self.shard.dtype)
            )
            if not accumulates:
                total.copy_(new)
            else:
                if before is not self.shard or not in_place:
                    read_into(total, before, span.start)
                total += (
                    new if new.is_cpu else tier.staging.first.take(len(new), new.dtype).copy_(new)
                )
            self._measure(total, totals)
            if not in_place:
                write(self.shard, span.start, total)

    def _measure(self, values: torch.Tensor, totals: torch.Tensor) -> None:
        self._tiers.host_norm(values if values.dtype in FLOATS else values.float(), totals)
