"""Take SIGTERM and SIGUSR1 as a request to stop at the next step, and a second SIGTERM as final."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from anyzero import _launcher_link
from anyzero._text import log_line
from anyzero._torch_private import is_called_from
from anyzero.errors import warn

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_listening: list["StopSignals"] = []


class StopSignals:
    """This process's handlers of both signals, from now until `close`."""

    def __init__(self, before_exit: Callable[[], None]) -> None:
        """`before_exit` is called at a second SIGTERM, on any thread, and must be quick."""
        self.received: str | None = None
        """The name of the first signal that came."""
        self._before_exit, self._first_sigterm = before_exit, 0.0
        self._earlier: dict[int, Any] = {}
        self._pipe: int | None = None
        if threading.current_thread() is not threading.main_thread():
            warn(
                "initialize was not called on the main thread, which alone can handle signals. "
                "So SIGTERM and SIGUSR1 will end this job without a save."
            )
            return
        for stopped in list(_listening):  # the script has caught an earlier run's SystemExit
            stopped.close()
        self._earlier = {number: signal.signal(number, self._handle) for number in _SIGNALS}
        self._start_watching()
        _listening.append(self)
        _launcher_link.announce_saving()

    def close(self) -> None:
        """Give the signals back to the handlers that had them."""
        if self in _listening and threading.current_thread() is threading.main_thread():
            _listening.remove(self)
            _launcher_link.tell("saves", False)
            self._restore(*_SIGNALS)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.received = self.received or signal.Signals(number).name
        if self._pipe is None:
            self._count(number)
        if callable(earlier := self._earlier[number]):
            earlier(number, frame)

    def _start_watching(self) -> None:
        """Python runs no handler while the main thread is in a collective, so a thread counts."""
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        if (taken := signal.set_wakeup_fd(writing, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(taken)  # it is an event loop's
            os.close(reading)
            os.close(writing)
            return

        def watch() -> None:
            while number := os.read(reading, 1):
                self._count(number[0])
            os.close(reading)

        self._pipe = writing
        threading.Thread(target=watch, name="anyzero signals", daemon=True).start()

    def _count(self, number: int) -> None:
        if number != signal.SIGTERM:
            return
        self._first_sigterm = self._first_sigterm or time.monotonic()
        if time.monotonic() - self._first_sigterm > _launcher_link.ECHO_SECONDS:
            try:
                log_line("A second SIGTERM came, so this rank exits now, without a save.")
                self._before_exit()
            finally:
                os._exit(128 + signal.SIGTERM)

    def _restore(self, *numbers: int) -> None:
        for number in numbers:
            if signal.getsignal(number) == self._handle:
                signal.signal(number, self._earlier[number] or signal.SIG_DFL)
        if (pipe := self._pipe) is not None:
            self._pipe = None
            if (current := signal.set_wakeup_fd(-1)) != pipe:
                signal.set_wakeup_fd(current)
            os.close(pipe)


def _after_fork() -> None:
    """A child must still end when its parent terminates it. SIGUSR1 stays harmless to it."""
    if not _listening:
        return
    while _listening:
        _listening.pop()._restore(signal.SIGTERM)
    if is_called_from(("torch.utils.data",)):
        with suppress(AttributeError):  # macOS cannot tell who sent a signal
            _obey_only_the_parent(signal.sigwaitinfo)


def _obey_only_the_parent(wait: Callable[[set[int]], Any]) -> None:
    """A scheduler signals a data loader's workers too, and their deaths would cut a step short."""
    parent = os.getppid()

    def listen() -> None:
        while wait({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=listen, name="anyzero signals", daemon=True).start()


os.register_at_fork(after_in_child=_after_fork)
