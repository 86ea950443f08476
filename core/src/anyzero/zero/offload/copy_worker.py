"""Copies between places, in the background."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch

from anyzero.hal.accelerator import Accelerator
from anyzero.hal.collectives import Handle


class CopyWorker:
    """A thread with a stream of its own. Its copies run in order, and may block as they please."""

    def __init__(self, accelerator: Accelerator, device: torch.device) -> None:
        self._accelerator, self._device = accelerator, device
        self._stream = accelerator.Stream()
        self._thread = ThreadPoolExecutor(1, "anyzero-copy")

    def start(self, copy: Callable[[], object]) -> Handle:
        """It follows the work that compute has so far. Waiting for it blocks the host."""
        ready = self._accelerator.current_stream().record_event()
        return _CopyHandle(self._thread.submit(self._run, copy, ready))

    def _run(self, copy: Callable[[], object], ready: object) -> None:
        self._accelerator.set_device(self._device.index or 0)
        with self._accelerator.stream(self._stream), torch.no_grad():
            self._stream.wait_event(ready)
            try:
                copy()
            finally:
                self._stream.synchronize()


@dataclass(frozen=True)
class _CopyHandle:
    """A copy that has been given to a worker."""

    future: Future[None]

    def wait(self) -> None:
        self.future.result()
