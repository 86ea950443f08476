"""The two levels of servers between a rank and the board.

Some ranks keep a relay for themselves and the ranks that follow them, and rank 0 also keeps the
board. A relay passes equal posts on as one, so the board hears from few.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from anyzero.zero.agreement.board import Board
from anyzero.zero.agreement.messages import PATIENCE_SECONDS, Message, Post, Reply
from anyzero.zero.agreement.wire import Connection, in_background

RANKS_FOR_EACH_RELAY = 32
READY = "ready"
"""What a server says once it can reach its new client."""

Send = Callable[[list[Any]], None]
_UNASKED = (Reply.ROLL_CALL, Reply.CLOSED, Reply.SERVE_ASIDE)


def relay_of(rank: int) -> int:
    return rank - rank % RANKS_FOR_EACH_RELAY


def describe_loss_of(rank: int) -> str:
    return f"rank {rank} died or left. Its output has the cause"


class BoardServer:
    """The board, behind a lock, with a way to reach each relay."""

    def __init__(self, ranks: int) -> None:
        self._board = Board(ranks, self._reply)
        self._handlers = {kind: getattr(self._board, kind.name.lower()) for kind in Message}
        self._lock = threading.Lock()
        self.relays: dict[int, Send] = {}

    def take(self, message: list[Any]) -> None:
        kind, *arguments = message
        with self._lock:
            self._handlers[kind](*arguments)

    def serve(self, rank: int, relay: Connection) -> None:
        """Take the messages of that rank's relay until it goes. Each has a thread for this."""
        try:
            with self._lock:
                self.relays[rank] = relay.send
                relay.send(READY)
            while True:
                self.take(relay.receive())
        finally:
            self.take([Message.LEAVE, rank])

    def _reply(self, ranks: Collection[int], reply: Reply, detail: object) -> None:
        by_relay = defaultdict[int, list[int]](list)
        for rank in sorted(ranks, reverse=True):  # each server's own rank last, as it may then exit
            by_relay[rank - rank % RANKS_FOR_EACH_RELAY].append(rank)
        for relay, members in by_relay.items():
            with suppress(OSError, KeyError):  # its own thread will find that it has gone
                self.relays[relay]([members, reply, detail])


class Relay:
    """What carries the messages of a few ranks to the board, and its replies back."""

    def __init__(self, rank: int, ranks: int) -> None:
        self._members = range(rank, min(rank + RANKS_FOR_EACH_RELAY, ranks))
        self._clients: dict[int, Connection] = {}
        self._lock = threading.Lock()
        self._to_board: Send = lambda message: None
        self._held = defaultdict[Post, list[int]](list)
        self._waiting: set[int] = set()
        """The members that have posted, and have had no reply."""
        self._next_reminder = 0.0

    def attach(self, board: BoardServer) -> None:
        """To the board in this process."""
        self._to_board, board.relays[self._members.start] = board.take, self._deliver

    def connect(self, board: Connection) -> None:
        board.receive()
        self._to_board = board.send
        in_background(self._listen, board)

    def serve(self, rank: int, client: Connection) -> None:
        """Take one rank's messages until it goes. Each rank has a thread of its own for this."""
        try:
            self._clients[rank] = client
            client.send(READY)
            while True:
                self._take(rank, *client.receive())
        finally:
            self._take(rank, Message.LEAVE)

    def _take(self, rank: int, message: int, *arguments: Any) -> None:
        with self._lock, suppress(OSError):  # `_listen` finds that the board has gone
            if message == Message.POST:
                self._held[post := Post(*arguments)].append(rank)
                self._waiting.add(rank)
                if post.is_urgent or len(self._waiting) == len(self._members):
                    self._send_held()
                return
            self._send_held()
            if message != Message.WAIT or self._is_worth_sending(*arguments):
                self._to_board([message, rank, *arguments])

    def _is_worth_sending(self, seconds: float, timeout: float) -> bool:
        """One waiting member can remind the board for all, until its own time has run out."""
        if (now := time.monotonic()) < self._next_reminder and seconds <= timeout:
            return False
        self._next_reminder = now + PATIENCE_SECONDS / 2
        return True

    def _send_held(self) -> None:
        while self._held:
            post, ranks = self._held.popitem()
            self._to_board([Message.POST, ranks, *post])

    def _listen(self, board: Connection) -> None:
        board.set_timeout(None)
        try:
            while True:
                self._deliver(board.receive())
        except OSError:
            self._deliver([self._members[::-1], Reply.BROKEN, describe_loss_of(0)])
            board.close()

    def _deliver(self, message: list[Any]) -> None:
        """It takes no lock, since the board may call it while it is taking this relay's message."""
        ranks, reply, detail = message
        if reply not in _UNASKED:
            self._waiting.difference_update(ranks)
        for rank in ranks:
            with suppress(OSError, KeyError):  # its own thread will find that it has gone
                self._clients[rank].send([reply, detail])
