"""Copies between places, in the background."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch

from anyzero.hal.accelerator import Accelerator
from anyzero.hal.collectives import Handle


class CopyWorker:
    """A thread with a stream of its own. Its copies run in order, and may block as they please.

    Where no second thread may use the device, the caller's thread makes each copy at once.
    """

    def __init__(self, accelerator: Accelerator, device: torch.device) -> None:
        self._accelerator, self._index = accelerator, device.index
        self._thread: ThreadPoolExecutor | None = None
        if accelerator.is_thread_safe():
            self._stream = accelerator.Stream()
            self._thread = ThreadPoolExecutor(
                1, "anyzero-copy", accelerator.set_device, (device.index or 0,)
            )

    def start(self, copy: Callable[[], object]) -> Handle:
        """It follows the work that compute has so far. Waiting for it blocks the host."""
        if self._thread is None:
            return _CopyHandle(self._run_here(copy))
        ready = self._accelerator.current_stream(self._index).record_event()
        return _CopyHandle(self._thread.submit(self._run, copy, ready))

    def _run(self, copy: Callable[[], object], ready: object) -> None:
        with self._accelerator.stream(self._stream), torch.no_grad():
            self._stream.wait_event(ready)
            try:
                copy()
            finally:
                self._stream.synchronize()

    def _run_here(self, copy: Callable[[], object]) -> Future[None]:
        outcome = Future[None]()
        try:
            with torch.inference_mode(False), torch.no_grad():
                copy()
            self._accelerator.current_stream(self._index).synchronize()
        except Exception as error:  # it is raised by `wait`, as a thread's would be
            outcome.set_exception(error)
        else:
            outcome.set_result(None)
        return outcome


@dataclass(frozen=True)
class _CopyHandle:
    """A copy that has been given to a worker."""

    future: Future[None]

    def wait(self) -> None:
        self.future.result()
