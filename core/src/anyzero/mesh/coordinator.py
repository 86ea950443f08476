"""The job's one control channel. Its messages stay on the host, and never pass through a device."""

import ipaddress
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from anyzero.errors import CommunicationError, ConfigError
from anyzero.hal.collectives.interface import Group
from anyzero.hal.host import address_towards, this_host
from anyzero.mesh._torch_private import store_of
from anyzero.mesh.store_channel import StoreChannel
from anyzero.mesh.store_client import tcp_store_of
from anyzero.mesh.store_server import serving_briefly

PATIENCE_SECONDS = 60.0
"""How long a rank waits for others that may never come. They may be reading a slower disk."""

_CONNECT_TIMEOUT = timedelta(seconds=5)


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
    """The default explanation: a rank's own error, or else one that names the first to fail."""
    return own or ConfigError(f"Rank {failures[0].rank} could not start. {failures[0]}")


class Coordinator:
    """The channel through which a job's ranks exchange small values, and succeed or fail as one.

    Every rank makes each call, in the same order. Values are anything that JSON can hold.

    A wait for a rank that has died, or that stays away past the timeout, ends in a
    `CommunicationError` on all the others, and so does every later call. A waiting rank sees a
    death on its own host at once. Any other shows through the alarm, the heartbeats or the timeout.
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
            _wait_for_ranks(key)
            store = store_of(key)
            coordinator = Coordinator.on_store(store, rank, size)
            if size > 1 and dist.get_global_rank(key, 0) != 0:
                coordinator = _with_own_store(coordinator, store)
            weakref.finalize(key, coordinator._channel.close).atexit = False
            _coordinators[key] = coordinator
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
        return self._exchange("an exchange of values", value)

    def broadcast(self, value: Any, source: int = 0) -> Any:
        """The source's value."""
        own = value if self.rank == source else None
        return self._exchange(f"a broadcast from rank {source}", own)[source]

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

    def muster(self, occasion: str, seconds: float) -> bool:
        """Whether every rank comes for that occasion before any has waited its seconds.

        A rank may call it alone. All that do call it get the same answer, until the next exchange.
        """
        return self._channel.muster(occasion, seconds)

    def vote_for(self, seconds: float) -> bool:
        """Whether every rank votes for the next ballot, before any has waited its seconds.

        In each ballot every rank calls either this or `abstain`. All voters get the same answer.
        """
        return self._channel.vote_for(seconds)

    def abstain(self) -> None:
        """Make the next ballot fail at once. It waits for no other rank."""
        self._channel.abstain()

    def give_up(self, cause: str) -> None:
        """Have every rank's waits, and all later calls, raise with that cause. Any thread may."""
        self._channel.give_up(cause)

    def raise_if_broken(self) -> None:
        """Raise if a rank has given up, or is known to be dead. Any thread may, alone."""
        self._channel.raise_if_broken()

    def for_thread(self) -> "Coordinator":
        """One between the same ranks that another thread may use, beside this one."""
        return Coordinator(self._channel.branch())

    @contextmanager
    def without_timeout(self) -> Iterator[None]:
        """For work that may take any time: a rank is waited for as long as it sends heartbeats."""
        with self._channel.heartbeats():
            yield

    def set_alarm(self, alarm: Callable[[], None]) -> None:
        """Have a long wait call `alarm`, which raises if it knows of a rank that has failed.

        It is called a few times a second, so it should not block.
        """
        self._channel.alarm = alarm

    def _exchange(self, call: str, value: Any) -> list[Any]:
        """Values go with the kind of their call, so that ranks out of step cannot misread them."""
        calls, values = zip(*self._channel.exchange([call, value]), strict=True)
        for rank, other in enumerate(calls):
            if other != calls[0]:
                raise CommunicationError(
                    f"The ranks are out of step: rank 0 is in {calls[0]}, but rank {rank} is in "
                    f"{other}. Every rank must make the same calls, in the same order."
                )
        return list(values)

    def _compare(self, result: Any, own: Exception | None, explain: Explanation) -> list[Any]:
        failure = None
        if own is not None:
            failure = Failure(self.rank, [kind.__name__ for kind in type(own).__mro__], str(own))
        outcomes = self._exchange("a check for failures", [result, failure])
        results, reports = zip(*outcomes, strict=True)
        if failures := [Failure(*report) for report in reports if report]:
            error = explain(failures, own)
            if error is own:
                raise error
            raise error from own
        return list(results)


def all_come(occasion: str, coordinator: Coordinator | None = None) -> bool:
    """Whether every rank makes this call in time. A rank may make it alone.

    The ranks are the coordinator's, or else the whole job's, which need never have met.
    """
    world: Any = dist.group.WORLD
    met = coordinator or _coordinators.get(world)
    # Signing in takes no introduction, which would wait for every rank.
    ranks = met or StoreChannel(store_of(world), "anyzero", world.rank(), world.size())
    if have_come := ranks.muster(occasion, PATIENCE_SECONDS):
        (met or Coordinator.of()).exchange(None)  # or the answer would stand for a later call
    return have_come


def _wait_for_ranks(group: Any) -> None:
    """Until the ranks are introduced, only the group's own library can tell that one has died."""
    if dist.get_world_size(group) == 1 or "cpu:" not in dist.get_backend_config(group):
        return
    try:
        dist.all_reduce(torch.zeros(1, device="cpu"), group=group)
    except RuntimeError as error:
        raise CommunicationError(
            f"Rank {dist.get_rank(group)} waited for the others to start, but one of them died or "
            f"did not come in time. Its output has the cause. The library said: {error}"
        ) from error


def _with_own_store(coordinator: Coordinator, store: Any) -> Coordinator:
    """The same ranks' coordinator on a TCP store that their first rank serves. Collective.

    It is for a group without the job's rank 0, which may finish first and take the job's store
    with it. If a rank cannot reach the new store, all stay with the job's.
    """
    shared, own, offer = tcp_store_of(store), None, None
    with ExitStack() as open_port:
        if coordinator.rank == 0 and shared is not None:
            with suppress(OSError, dist.DistError):
                own = open_port.enter_context(serving_briefly(address_towards(shared.host)))
                offer = own.host, own.port, this_host().network
        if (offer := coordinator.broadcast(offer)) is None:
            return coordinator
        if coordinator.rank != 0:
            own = _connect(*offer)
        if not all(coordinator.exchange(own is not None)) or own is None:
            return coordinator
    own.set_timeout(store.timeout)
    return Coordinator.on_store(own, coordinator.rank, coordinator.size)


def _connect(address: str, port: int, network: str) -> TCPStore | None:
    if network == this_host().network or not ipaddress.ip_address(address).is_loopback:
        with suppress(dist.DistError):
            return TCPStore(address, port, timeout=_CONNECT_TIMEOUT)
    return None


_coordinators = weakref.WeakKeyDictionary[Any, Coordinator]()
