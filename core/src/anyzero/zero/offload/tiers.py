"""What an engine needs to keep shards off the device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch

from anyzero.comm import DONE
from anyzero.config.zero_schema import Offload
from anyzero.hal.accelerator import Accelerator, get_host_accelerator
from anyzero.hal.accelerator.interface import builder_for
from anyzero.hal.ops import NormBuilder, NormOp
from anyzero.zero.offload.copy_worker import CopyWorker
from anyzero.zero.offload.places import Place
from anyzero.zero.offload.staging import PerThread, host_memory
from anyzero.zero.offload.store import Store, SwapFile, write


class Tier:
    """Makes stores as one of the config's offload sections says."""

    def __init__(self, section: Offload, accelerator: Accelerator, device: torch.device) -> None:
        self.accelerator, self.is_pinned = accelerator, section.pin_memory
        self.staging = PerThread(accelerator, self.is_pinned)
        self._folder, self._device = Path(section.nvme_path or ""), device
        self._swap: SwapFile | None = None

    @torch.inference_mode(False)
    def allocate(self, place: Place, length: int, dtype: torch.dtype) -> Store:
        """In a file it starts as zeros, and elsewhere uninitialised."""
        if place is Place.DISK:
            self._swap = self._swap or SwapFile(self._folder, self.staging)
            return self._swap.allocate(length, dtype)
        if place is Place.HOST:
            return host_memory(self.accelerator, length, dtype, self.is_pinned)
        return torch.empty(length, dtype=dtype, device=self._device)

    def keep(self, place: Place, values: torch.Tensor, dtype: torch.dtype) -> Store:
        write(store := self.allocate(place, len(values), dtype), 0, values)
        return store

    def let_go(self) -> None:
        self._swap = None


class Tiers:
    def __init__(
        self, weights: Offload, optimizer: Offload, accelerator: Accelerator, device: torch.device
    ) -> None:
        self.weights = Tier(weights, accelerator, device)
        self.optimizer = Tier(optimizer, accelerator, device)
        self.has_files = Place.DISK.value in (weights.device, optimizer.device)
        self.failure: str | None = None
        """The first error of a file that the other ranks have not heard of yet."""
        self._accelerator, self._device = accelerator, device
        self._departure, self._after_departure = DONE, _nothing

    @cached_property
    def inbound(self) -> CopyWorker:
        return CopyWorker(self._accelerator, self._device)

    @cached_property
    def outbound(self) -> CopyWorker:
        return CopyWorker(self._accelerator, self._device)

    @cached_property
    def host_norm(self) -> NormOp:
        return builder_for(get_host_accelerator(), NormBuilder).load()

    def depart(self, errand: Callable[[], None], afterwards: Callable[[], None]) -> None:
        """Send something off the device. One goes at a time, which bounds what waits there."""
        self.finish_departure()
        self._departure, self._after_departure = self.outbound.start(errand), afterwards

    def finish_departure(self) -> None:
        departure, afterwards = self._departure, self._after_departure
        self._departure, self._after_departure = DONE, _nothing
        with self.putting_off_failure():
            departure.wait()
        afterwards()

    @contextmanager
    def putting_off_failure(self) -> Iterator[None]:
        """For where this rank must go on with its collectives. All raise it at the step."""
        try:
            yield
        except OSError as error:
            if not self.has_files:
                raise
            self.failure = self.failure or str(error)


def _nothing() -> None: ...
