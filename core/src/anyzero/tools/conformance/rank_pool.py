"""Rank processes that run checks on request. A crash or a hang becomes a failed result."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points, version
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from anyzero.tools.conformance.plan import LOAD, Offer, RankSetup
from anyzero.tools.conformance.rank import Focus, serve
from anyzero.tools.conformance.results import Result, Status

_GRACE = 0.2  # seconds for a rank's death to show, after a peer has complained of it
_STARTING = 30.0  # seconds that new ranks get at least, to import torch and open the device
_PARTING = 5.0  # seconds for a rank to leave by itself
_LOG_LINES = 40


class RankPool:
    """A set of rank processes that run each check together.

    They start on first use, and again after a failure, which may have damaged them.
    """

    def __init__(self, backend: str | None, ranks: int, folder: Path, timeout: float) -> None:
        self._backend, self._size, self._folder, self._timeout = backend, ranks, folder, timeout
        self._ranks: list[_Rank] = []

    def __enter__(self) -> RankPool:
        return self

    def __exit__(self, *exception: object) -> None:
        for rank in self._ranks:
            rank.ask(None)
        self._stop(patience=0 if any(exception) else _PARTING)

    def load(self) -> tuple[Result, Offer | None]:
        answer = self._ask(LOAD, set())
        if isinstance(answer, Result):
            return answer, None
        devices = f"{answer.devices} device{'s' * (answer.devices > 1)}"
        return Result(LOAD, Status.PASSED, f"{answer.backend}, with {devices}"), answer

    def run(self, name: str, failed: set[str]) -> Result:
        answer = self._ask(name, failed)
        assert isinstance(answer, Result)
        return answer

    def _ask(self, name: str, failed: set[str]) -> Result | Offer:
        timeout = self._timeout
        if not self._ranks:
            timeout = max(timeout, _STARTING)
            folder = Path(tempfile.mkdtemp(dir=self._folder))
            for index in range(self._size):
                setup = RankSetup(self._backend, index, self._size, folder, timeout)
                self._ranks.append(_Rank(setup))
        for rank in self._ranks:
            rank.ask((name, failed))
        if failure := self._first_failure(name, timeout):
            self._stop(patience=0)
            return failure
        assert self._ranks[0].answer is not None
        return self._ranks[0].answer

    def _first_failure(self, name: str, timeout: float) -> Result | None:
        deadline = time.monotonic() + timeout
        while busy := [rank for rank in self._ranks if rank.answer is None]:
            signs = [sign for rank in busy for sign in (rank.connection, rank.process.sentinel)]
            if not wait(signs, min(max(0, deadline - time.monotonic()), 3600)):
                if time.monotonic() >= deadline:
                    break
                continue
            for rank in busy:
                if rank.has_died():
                    return rank.death(name)
            if any(rank.failure for rank in self._ranks):
                deadline = min(deadline, time.monotonic() + _GRACE)
        if failures := [rank.failure for rank in self._ranks if rank.failure]:
            return failures[0]
        return busy[0].hang(name, timeout) if busy else None

    def _stop(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        for rank in self._ranks:
            rank.process.join(max(0, deadline - time.monotonic()))
            rank.process.kill()
        for rank in self._ranks:
            rank.process.join(_PARTING)  # a process stuck in a driver may not even die
            rank.connection.close()
        self._ranks.clear()


class _Rank:
    """The supervisor's handle on one rank's process."""

    def __init__(self, setup: RankSetup) -> None:
        context = _process_context()
        self._setup, self._focus = setup, Focus(context.RawArray(ctypes.c_char, 512))
        self.answer: Result | Offer | None = None
        self.connection: Connection
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(setup, theirs, self._focus))
        self.process.start()
        theirs.close()

    @property
    def failure(self) -> Result | None:
        return self.answer if isinstance(self.answer, Result) and self.answer.failed else None

    def ask(self, question: object) -> None:
        self.answer = None
        self._setup.log.write_bytes(b"")  # so that a failure shows only this check's output
        with suppress(OSError):  # its death is noticed in the wait for its answer
            self.connection.send(question)

    def has_died(self) -> bool:
        """Take the rank's answer, if it has come."""
        was_alive = self.process.is_alive()
        try:
            if self.connection.poll():
                self.answer = self.connection.recv()
        except (EOFError, OSError):
            return True
        return self.answer is None and not was_alive

    def death(self, name: str) -> Result:
        self.process.join(_PARTING)
        code = self.process.exitcode or 0
        killer = {known.value: known.name for known in signal.Signals}.get(-code)
        return self._lost(name, f"crashed with {killer}" if killer else f"exited with code {code}")

    def hang(self, name: str, timeout: float) -> Result:
        with suppress(ProcessLookupError):
            os.kill(self.process.pid, signal.SIGUSR1)  # it writes its stack to its log
        time.sleep(_GRACE)
        return self._lost(name, f"hung: no answer in {timeout:g} s")

    def _lost(self, name: str, problem: str) -> Result:
        log = self._setup.log.read_text(errors="replace")
        trace = "\n".join(log.splitlines()[-_LOG_LINES:])
        return self._focus.failure(name, self._setup, problem, trace)


@cache
def _process_context() -> Any:
    """Fork, which saves seconds a rank, only where importing torch cannot touch a device."""
    is_plain = version("torch").endswith("+cpu") and not entry_points(group="torch.backends")
    if sys.platform != "linux" or not is_plain:
        return multiprocessing.get_context("spawn")
    import_module("anyzero.tools.conformance.checks")
    import_module("torch.compiler").list_backends()  # loads what torch's optimizers also import
    return multiprocessing.get_context("fork")
