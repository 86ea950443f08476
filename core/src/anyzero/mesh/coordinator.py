"""The job's one control channel. Its messages stay on the host, and never pass through a device."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, NamedTuple

import torch.distributed as dist

from anyzero.errors import ConfigError
from anyzero.hal.collectives.interface import Group
from anyzero.mesh._torch_private import store_of
from anyzero.mesh.store_channel import StoreChannel


class Failure(NamedTuple):
    """An exception that one rank raised, as every rank hears of it."""

    rank: int
    classes: list[str]
    """The names of its class and of that class's bases, the nearest first."""
    message: str

    def is_a(self, kind: type[BaseException]) -> bool:
        return kind.__name__ in self.classes

    def __str__(self) -> str:
        return f"{self.classes[0]}: {self.message}"


Explanation = Callable[[list[Failure], Exception | None], Exception]
"""Makes the error that a rank raises, from all the ranks' failures and its own, if it had one."""


def could_not_start(failures: list[Failure], own: Exception | None) -> Exception:
    return own or ConfigError(f"Rank {failures[0].rank} could not start. {failures[0]}")


class Coordinator:
    """How the ranks of a job exchange small values, and succeed or fail as one.

    Every rank makes each call, in the same order. Values are anything that JSON can hold. A wait
    for a rank that has died, or that stays away past the timeout, ends in a `CommunicationError`.
    """

    def __init__(self, channel: StoreChannel) -> None:
        self.rank, self.size = channel.rank, channel.size
        self._channel = channel

    @staticmethod
    def of(group: Group = None) -> "Coordinator":
        """The one that all users of a process group share. The first call is collective."""
        key: Any = group or dist.group.WORLD
        if key not in _coordinators:
            rank, size = dist.get_rank(group), dist.get_world_size(group)
            _coordinators[key] = Coordinator.on_store(store_of(key), rank, size)
        return _coordinators[key]

    @staticmethod
    def on_store(store: Any, rank: int, size: int) -> "Coordinator":
        """For ranks that have met at a store, and may have no process group yet. Collective."""
        channel = StoreChannel(store, "anyzero", rank, size)
        channel.introduce()
        return Coordinator(channel)

    @staticmethod
    def alone() -> "Coordinator":
        """For a program that is no part of a job."""
        return Coordinator.on_store(None, rank=0, size=1)

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value."""
        return self._channel.exchange(value)

    def broadcast(self, value: Any, source: int = 0) -> Any:
        """The source's value."""
        return self.exchange(value if self.rank == source else None)[source]

    def run(self, action: Callable[[], Any], explain: Explanation = could_not_start) -> list[Any]:
        """Every rank's result of the action. If it raises on any rank, all raise.

        The action must make no collective call, since a rank that has raised would not join it.
        """
        try:
            result = action()
        except Exception as error:
            return self._compare(None, error, explain)
        return self._compare(result, None, explain)

    @contextmanager
    def failing_together(self, explain: Explanation = could_not_start) -> Iterator[None]:
        """As `run`, for the body of a `with` block."""
        try:
            yield
        except Exception as error:
            self._compare(None, error, explain)
        else:
            self._compare(None, None, explain)

    def require_same(self, facts: Sequence[str], advice: str) -> None:
        """Raise on every rank, naming the first difference, unless all state the same facts."""
        pairs = zip_longest(self.broadcast(facts), facts, fillvalue="nothing more")
        differences = (
            f"rank 0 has {theirs}, but rank {self.rank} has {ours}"
            for theirs, ours in pairs
            if theirs != ours
        )
        if difference := next(filter(None, self.exchange(next(differences, None))), None):
            raise ConfigError(f"The ranks differ: {difference}. {advice}")

    def for_thread(self) -> "Coordinator":
        """One between the same ranks that another thread may use, beside this one."""
        return Coordinator(self._channel.branch())

    @contextmanager
    def without_timeout(self) -> Iterator[None]:
        """For work that may take any time: a rank is waited for as long as it sends heartbeats."""
        with self._channel.heartbeats():
            yield

    def set_alarm(self, alarm: Callable[[], None]) -> None:
        """Have a long wait call `alarm`, which raises if it knows of a rank that has failed."""
        self._channel.alarm = alarm

    def _compare(self, result: Any, own: Exception | None, explain: Explanation) -> list[Any]:
        failure = None
        if own is not None:
            failure = Failure(self.rank, [kind.__name__ for kind in type(own).__mro__], str(own))
        results, reports = zip(*self.exchange([result, failure]), strict=True)
        if failures := [Failure(*report) for report in reports if report]:
            error = explain(failures, own)
            if error is own:
                raise error
            raise error from own
        return list(results)


_coordinators = weakref.WeakKeyDictionary[Any, Coordinator]()
