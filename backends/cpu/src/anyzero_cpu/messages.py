"""Point-to-point messages, posted together as one collective of a process group or as a batch.

gloo's own all-gather and reduce-scatter pass through buffers that they allocate for each call. Its
sends and receives go straight between a tensor and a socket, on a thread that needs no GIL.
"""

import os
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from anyzero.errors import CommunicationError
from anyzero.hal.collectives import Group, Kind

# Tags keep these messages from the script's own, which count from zero. MPI promises only 15 bits.
_LAST_GLOO_TAG, _LAST_OTHER_TAG, _TAGS = 2**31 - 2**16, 2**15 - 1, 4096
_BATCH_TAG = _LAST_GLOO_TAG - _TAGS
_LONG_BYTES = 1 << 20


class Message(NamedTuple):
    """Bytes to send to a rank of the group, or the place for those that it sends."""

    peer: int
    data: torch.Tensor


class Relay(NamedTuple):
    """A message that is received, and then sent on to other ranks."""

    message: Message
    onward: Sequence[int]


class Messages(NamedTuple):
    """One rank's part in a collective. Two ranks' messages pair in order, relayed ones last."""

    receives: Sequence[Message]
    sends: Sequence[Message]
    relays: Sequence[Relay] = ()


def is_gloo(group: Group) -> bool:
    return "cpu:gloo" in dist.get_backend_config(group)


def post(kind: Kind, group: Group, messages: Messages) -> "Exchange":
    """Start a collective. All ranks start a group's collectives in the same order."""
    members: Any = dist.group.WORLD if group is None else group
    if (backlog := _backlogs.get(members)) is None:
        last_tag = _LAST_GLOO_TAG if is_gloo(group) else _LAST_OTHER_TAG
        backlog = _backlogs[members] = _Backlog(last_tag)
        # gloo finishes its own collectives before a group or the process ends, but not messages.
        weakref.finalize(members, backlog.finish_for_peers, os.getpid())
    transfer = _Transfer(members, backlog.next_tag(kind), messages)
    backlog.transfers.append(transfer)
    return Exchange(backlog, transfer)


class Exchange(NamedTuple):
    """The handle of the messages of one collective. It may be dropped without a wait."""

    backlog: "_Backlog"
    transfer: "_Transfer"

    def wait(self) -> None:
        try:
            self.backlog.finish_up_to(self.transfer)
        except BaseException:
            # Ctrl-C came between two messages. The caller may free the tensors that the rest use.
            self.backlog.finish_up_to(self.transfer)
            raise
        if self.transfer.error:
            raise self.transfer.error


def post_batch(group: Group, messages: Messages) -> "Batch":
    """Start messages on a gloo group. Only the ranks at their ends take part."""
    members = dist.group.WORLD if group is None else group
    peers = sorted({peer for peer, _ in (*messages.receives, *messages.sends)})
    return Batch(_Transfer(members, _BATCH_TAG, messages), dist.get_rank(group), peers)


class Batch(NamedTuple):
    """The handle of a batch. It waits for no earlier one, whose peer may be far from ready."""

    transfer: "_Transfer"
    rank: int
    peers: list[int]

    def wait(self) -> None:
        self.transfer.finish()
        if error := self.transfer.error:
            peers = " and ".join(f"rank {peer}" for peer in self.peers)
            raise CommunicationError(
                f"Rank {self.rank}'s messages with {peers} failed. If another rank has stopped, "
                f"its output has the cause. The library said: {error}"
            ) from error


class _Transfer:
    """The library's work on the messages of one collective or batch."""

    def __init__(self, group: Any, tag: int, messages: Messages) -> None:
        self.error: RuntimeError | None = None
        self.is_finished = False
        self._finishing = threading.Lock()
        self._relaying: threading.Thread | None = None
        self._arrivals: list[list[Any]] = []
        self._receives: list[Any] = []
        self._sends: list[Any] = []
        with self._noting_failure():
            # Receives go first. A peer sends only once it hears of one, and that word would
            # otherwise queue behind this rank's data, so that the two directions took turns.
            self._arrivals += (_post(group.recv, [relay.message], tag) for relay in messages.relays)
            self._receives += _post(group.recv, messages.receives, tag)
            self._sends += _post(group.send, messages.sends, tag)
            if messages.relays:
                relay = partial(self._relay, group, tag, messages.relays)
                self._relaying = threading.Thread(target=relay, name="anyzero-relay", daemon=True)
                self._relaying.start()

    def finish(self) -> None:
        with self._finishing:
            # The relay's own thread comes here if it was the last to hold the group.
            if self._relaying and self._relaying is not threading.current_thread():
                self._relaying.join()
            with self._noting_failure():
                _wait(self._receives)
                _wait(self._sends)
            self.is_finished = True

    def _relay(self, group: Any, tag: int, relays: Sequence[Relay]) -> None:
        with self._noting_failure():
            for (message, onward), arrival in zip(relays, self._arrivals, strict=True):
                _wait(arrival)
                self._sends += _post(group.send, [Message(to, message.data) for to in onward], tag)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.error = error
            # Dropping the rest stops the library from using tensors that the caller will now free.
            for works in (*self._arrivals, self._receives, self._sends):
                works.clear()


class _Backlog:
    """A group's unfinished transfers, oldest first. The library drops work that nothing holds."""

    def __init__(self, last_tag: int) -> None:
        self.transfers: list[_Transfer] = []
        self._last_tag, self._count = last_tag, 0

    def next_tag(self, kind: Kind) -> int:
        """Calls that differ in their kind or their turn never pair."""
        self._count += 1
        return self._last_tag - (2 * self._count + (kind is Kind.ALL_GATHER)) % _TAGS

    def finish_up_to(self, last: _Transfer) -> None:
        """The earlier ones are ahead in the same sockets, so waiting for them costs nothing."""
        for transfer in self.transfers.copy():
            if last.is_finished:
                return
            transfer.finish()
            with suppress(ValueError):  # another thread was first
                self.transfers.remove(transfer)

    def finish_for_peers(self, owner: int) -> None:
        """A forked child has no part in them, and a rank that has raised waits for no one."""
        if os.getpid() == owner and not hasattr(sys, "last_value"):
            for transfer in self.transfers.copy():
                transfer.finish()


_backlogs = weakref.WeakKeyDictionary[Any, _Backlog]()


def _post(start: Any, messages: Sequence[Message], tag: int) -> list[Any]:
    return [start([piece], peer, tag) for peer, data in messages for piece in _pieces(data)]


def _pieces(data: torch.Tensor) -> Sequence[torch.Tensor]:
    """A long message's last byte goes by itself, and is waited for first.

    When a peer dies, gloo fails the receives that have not begun. One that is half read waits on
    until the timeout.
    """
    return (data[:-1], data[-1:]) if len(data) > _LONG_BYTES else (data,)


def _wait(works: list[Any]) -> None:
    """Last to first. Each leaves the list, since a second wait for it would never end."""
    while works:
        works.pop().wait()
