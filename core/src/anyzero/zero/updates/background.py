"""Offloaded updates that go on in a thread, after their step has returned."""

import logging
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import torch

from anyzero.errors import DamagedStateError
from anyzero.hal.accelerator import Accelerator
from anyzero.hal.collectives import DONE, Handle
from anyzero.zero.offload.copy_worker import CopyWorker


class BackgroundUpdates:
    """A queue of updates. Once one has failed, waiting for any of them raises, until `finish`."""

    def __init__(self, accelerator: Accelerator, device: torch.device) -> None:
        self._accelerator, self._device = accelerator, device
        self._failures: list[Exception] = []
        self._last: Handle | None = DONE
        """`None` if Ctrl-C came before it was known."""

    def start(self, update: Callable[[], None]) -> Handle:
        self._last = None
        self._last = self._worker.start(partial(_run, update, self._failures))
        return _Update(self._last, self._failures)

    def finish(self) -> Exception | None:
        """Wait for them all, and return the first error."""
        (self._last or self._worker.start(lambda: None)).wait()
        self._last, failure = DONE, next(iter(self._failures), None)
        self._failures.clear()
        return failure

    @cached_property
    def _worker(self) -> CopyWorker:
        return CopyWorker(self._accelerator, self._device)


class _Update(NamedTuple):
    """The handle of one update. Any thread may wait for it, any number of times."""

    handle: Handle
    failures: list[Exception]

    def wait(self) -> None:
        self.handle.wait()
        for failure in self.failures[:1]:
            raise DamagedStateError(
                f"An offloaded update failed: {failure!r}. The weights may be half updated. "
                "Mend the cause, and load a checkpoint."
            ) from failure


def _run(update: Callable[[], None], failures: list[Exception]) -> None:
    try:
        update()
    except Exception as error:
        failures.append(error)
        if len(failures) == 1:  # the script may end before anything waits for it
            logging.getLogger("anyzero").error("An offloaded update failed: %r", error)
