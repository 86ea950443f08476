"""A flat's gradient whose shard is off the device."""

from functools import partial

import torch

from anyzero.hal.ops.checks import FLOATS
from anyzero.zero.offload.arrays import in_host_memory, read_into, write
from anyzero.zero.offload.places import Place
from anyzero.zero.offload.staging import spans
from anyzero.zero.params.flat import Flat
from anyzero.zero.params.local_slice import LocalSlice
from anyzero.zero.reduce.gradient import FlatGradient


class OffloadedGradient(FlatGradient):
    """A flat's gradient whose shard is in host memory or a file.

    A copy worker adds each reduction to the shard during backward, and takes its norm meanwhile.
    """

    _is_offloading = False

    def totals_on_host(self) -> torch.Tensor:
        self._finish_offload()
        if self._totals is None:
            self._totals = torch.zeros(2, dtype=torch.float32, device="cpu")
            with self._tiers.putting_off_failure():
                for span in spans(len(self.shard)):
                    self._measure(self.shard[span], self._totals)
        return self._totals

    def gradient_of(self, position: int) -> LocalSlice:
        self._finish_offload()
        return super().gradient_of(position)

    def clear(self) -> None:
        self.finish_reducing()
        self._finish_offload()
        super().clear()

    def _finish_transfers(self) -> None:
        self.finish_reducing()
        self._finish_offload()
        super()._finish_transfers()

    def _can_receive_reduction(self) -> bool:
        return False

    def _absorb(self, result: torch.Tensor) -> None:
        self._totals = torch.zeros(2, dtype=torch.float32, device="cpu")
        self._tiers.start_offload(
            partial(self._add, result, self.is_reduced, self._totals), self._after_offload
        )
        self._is_offloading = True

    def _after_offload(self) -> None:
        self._is_offloading = False
        self.whole.free()

    def _finish_offload(self) -> None:
        if self._is_offloading:
            self._tiers.finish_offload()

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


def make_gradient(flat: Flat) -> FlatGradient:
    is_offloaded = (
        flat.context.policy.shards_gradients and flat.places.optimizer is not Place.DEVICE
    )
    return OffloadedGradient(flat) if is_offloaded else FlatGradient(flat)
