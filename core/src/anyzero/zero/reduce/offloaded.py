"""A flat's gradient whose shard is off the device."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import zip_longest

import torch

from anyzero.hal.collectives import Handle
from anyzero.hal.ops.checks import FLOATS
from anyzero.zero.offload.arrays import in_host_memory, read_into, write
from anyzero.zero.offload.places import Place
from anyzero.zero.offload.staging import spans
from anyzero.zero.offload.stream_copy import start_copy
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
        self.flat.update.wait()  # the last step may still be reading the shard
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
        if in_host_memory(self.shard) and not result.is_cpu:
            if accumulates and before is not self.shard:
                read_into(self.shard[:], before)
            for span in self._download(result, accumulates):
                self._measure(self.shard[span], totals)
            return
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

    def _download(self, result: torch.Tensor, accumulates: bool) -> Iterator[slice]:
        """Bring it into a shard in host memory, and give each span as it is done.

        The next copy is always under way while the CPU works on the last.
        """
        tier, shard, chunks = self._tiers.optimizer, self.shard[:], spans(len(result))
        if not accumulates and shard.dtype == result.dtype:
            copies = [start_copy(shard[span], result[span], tier.accelerator) for span in chunks]
            for span, copy in zip(chunks, copies, strict=True):
                copy.wait()
                yield span
            return
        # The two halves of one staging buffer take turns.
        staging = tier.staging.first.take(chunks[0].stop, result.dtype)
        halves = staging.split(-(-len(staging) // 2))

        def start(span: slice, turn: int) -> tuple[torch.Tensor, torch.Tensor, Handle]:
            part = slice(turn * len(halves[0]), (turn + 1) * len(halves[0]))
            source = result[span][part]
            staged = halves[turn][: len(source)]
            return shard[span][part], staged, start_copy(staged, source, tier.accelerator)

        under_way = deque(start(chunks[0], turn) for turn in range(len(halves)))
        for span, following in zip_longest(chunks, chunks[1:]):
            for turn in range(len(halves)):
                total, staged, copy = under_way.popleft()
                copy.wait()
                (total.add_ if accumulates else total.copy_)(staged)
                if following:
                    under_way.append(start(following, turn))
            yield span

    def _measure(self, values: torch.Tensor, totals: torch.Tensor) -> None:
        self._tiers.host_norm(values if values.dtype in FLOATS else values.float(), totals)


def make_gradient(flat: Flat) -> FlatGradient:
    is_offloaded = (
        flat.context.policy.shards_gradients and flat.places.optimizer is not Place.DEVICE
    )
    return OffloadedGradient(flat) if is_offloaded else FlatGradient(flat)
