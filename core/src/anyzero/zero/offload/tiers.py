"""What an engine needs to keep shards off the device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path

import torch

from anyzero.config.zero_schema import Offload
from anyzero.hal.accelerator import Accelerator, get_host_accelerator
from anyzero.hal.accelerator.interface import builder_for
from anyzero.hal.collectives import DONE, Handle
from anyzero.hal.ops import NormBuilder, NormOp
from anyzero.zero.offload.arrays import Array, FileArray, SwapFile, read_into, write
from anyzero.zero.offload.copy_worker import CopyWorker
from anyzero.zero.offload.places import Place
from anyzero.zero.offload.read_ahead import ReadAhead, read_ahead_bytes
from anyzero.zero.offload.staging import PerThread, Staging, host_memory


class Tier:
    """What makes arrays in the place that one of the config's offload sections names."""

    def __init__(self, section: Offload, accelerator: Accelerator, device: torch.device) -> None:
        self.accelerator, self.is_pinned = accelerator, section.pin_memory
        self.staging = PerThread(accelerator, self.is_pinned)
        self._ring = Staging(accelerator, self.is_pinned, may_be_forked=False)
        self.folder, self._device = Path(section.nvme_path or ""), device
        self._swap: SwapFile | None = None

    def claim(self, nbytes: int) -> None:
        """Take space on the disk for arrays to come, so that making them cannot fail."""
        self._open_swap().claim(nbytes)

    @torch.inference_mode(False)
    def allocate(self, place: Place, length: int, dtype: torch.dtype) -> Array:
        """In a file it starts as zeros, and elsewhere uninitialised."""
        if place is Place.DISK:
            return self._open_swap().allocate(length, dtype)
        if place is Place.HOST:
            return host_memory(self.accelerator, length, dtype, self.is_pinned)
        return torch.empty(length, dtype=dtype, device=self._device)

    def keep(self, place: Place, values: torch.Tensor, dtype: torch.dtype) -> Array:
        write(array := self.allocate(place, len(values), dtype), 0, values)
        return array

    @cached_property
    @torch.inference_mode(False)
    def read_ahead(self) -> ReadAhead:
        return ReadAhead(self._ring.take(read_ahead_bytes(self._open_swap().nbytes), torch.uint8))

    def let_go(self) -> None:
        self._swap = None

    def close(self) -> None:
        """Give the space back at once. No array may be in use."""
        if self._swap:
            self._swap.file.close()
        self.let_go()

    def _open_swap(self) -> SwapFile:
        self._swap = self._swap or SwapFile(self.folder, self.staging)
        return self._swap


class Tiers:
    """An engine's two tiers, for weights and optimizer state, and the workers that copy to them."""

    def __init__(
        self, weights: Offload, optimizer: Offload, accelerator: Accelerator, device: torch.device
    ) -> None:
        self.weights = Tier(weights, accelerator, device)
        self.optimizer = Tier(optimizer, accelerator, device)
        self.has_files = Place.DISK.value in (weights.device, optimizer.device)
        self.reads_ahead = False
        """Whether weights in files pass through a `ReadAhead`. Training needs that memory more."""
        self.failure: str | None = None
        """The first error of a file that the other ranks have not heard of yet."""
        self._accelerator, self._device = accelerator, device
        self._offload, self._after_offload = DONE, _nothing

    @cached_property
    def inbound(self) -> CopyWorker:
        return CopyWorker(self._accelerator, self._device)

    @cached_property
    def outbound(self) -> CopyWorker:
        return CopyWorker(self._accelerator, self._device)

    @cached_property
    def host_norm(self) -> NormOp:
        return builder_for(get_host_accelerator(), NormBuilder).load()

    def start_fetch(self, values: torch.Tensor, partition: Array) -> Handle:
        """Start copying offloaded weights into `values`, for the model's use."""
        if self.reads_ahead and isinstance(partition, FileArray):
            return self.inbound.start(partial(self.weights.read_ahead.read_into, values, partition))
        return self.inbound.start(partial(read_into, values, partition))

    def start_offload(self, copy: Callable[[], None], afterwards: Callable[[], None]) -> None:
        """Send something off the device. One goes at a time, which bounds what waits there."""
        self.finish_offload()
        self._offload, self._after_offload = self.outbound.start(copy), afterwards

    def finish_offload(self) -> None:
        offload, afterwards = self._offload, self._after_offload
        self._offload, self._after_offload = DONE, _nothing
        with self.putting_off_failure():
            offload.wait()
        afterwards()

    def forget_failure(self) -> None:
        self.failure = None

    @contextmanager
    def putting_off_failure(self) -> Iterator[None]:
        """Keep a file's error until the step, where all ranks raise it, and go on meanwhile."""
        try:
            yield
        except OSError as error:
            if not self.has_files:
                raise
            self.failure = self.failure or str(error)


def _nothing() -> None: ...
