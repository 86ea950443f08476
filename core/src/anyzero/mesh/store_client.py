"""Calls to a store that give up if it does not answer."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import torch.distributed as dist

from anyzero.mesh.stopwatch import Stopwatch

_CHECK_SECONDS = 0.25

_Calls = SimpleQueue[tuple[Callable[[], Any], SimpleQueue[Any]] | None]
"""Each call comes with a queue for its result or its error."""


class SilentStoreError(dist.DistError):
    """A store has not answered, as when the process that serves it is frozen."""


class StoreClient:
    """A store's methods, each with a limit on how long it waits for the answer.

    Whatever its timeout, torch's client waits for ever on a server that is frozen. So one thread
    makes the calls, in order, and a caller that has waited long enough leaves it behind.
    """

    def __init__(self, store: Any) -> None:
        self._store, self._calls = store, _start_caller()
        weakref.finalize(self, self._calls.put, None).atexit = False

    @property
    def timeout(self) -> timedelta:
        """The store's own, for a key that is missing."""
        timeout: timedelta = self._store.timeout
        return timeout

    def call(self, method: str, *arguments: Any, patience: Callable[[], float]) -> Any:
        """`patience` gives the limit in seconds. It is asked throughout the wait."""
        answers = SimpleQueue[Any]()
        self._calls.put((partial(getattr(self._store, method), *arguments), answers))
        return _await_answer(answers, patience)


def connect_within(seconds: float, connect: Callable[[], Any]) -> Any:
    """The result of a function that connects to a store, which also waits for an answer."""
    calls, answers = _start_caller(), SimpleQueue[Any]()
    calls.put((connect, answers))
    calls.put(None)
    return _await_answer(answers, lambda: seconds)


def tcp_store_of(store: Any) -> Any:
    """The TCP store under any prefixes, or `None` if it is of another kind."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store if isinstance(store, dist.TCPStore) else None  # type: ignore[attr-defined]


def own_connection(store: Any) -> Any:
    """The same store, which another thread's blocking call cannot hold up, where torch can."""
    return store.clone() if tcp_store_of(store) and hasattr(store, "clone") else store


def _start_caller() -> _Calls:
    """A thread that makes the calls that it is given, until it is given `None`."""
    calls = _Calls()
    threading.Thread(target=_make_calls, args=[calls], name="anyzero store", daemon=True).start()
    return calls


def _await_answer(answers: SimpleQueue[Any], patience: Callable[[], float]) -> Any:
    waited = Stopwatch()
    while True:
        with suppress(Empty):
            if isinstance(answer := answers.get(timeout=_CHECK_SECONDS), Exception):
                raise answer
            return answer
        if waited.seconds() > (limit := patience()):
            raise SilentStoreError(f"It has not answered for {limit:g} s.")


def _make_calls(calls: _Calls) -> None:
    for call, answers in iter(calls.get, None):
        try:
            answer = call()
        except Exception as error:
            answer = error
        del call  # or the store, and its port, would outlive the caller's use of it
        answers.put(answer)
        del answer
