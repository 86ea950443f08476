"""Rank 0's service that takes each rank's messages to the board, and sends back its replies."""

import threading
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum

from anyzero.zero.agreement.board import Board, Reply
from anyzero.zero.agreement.wire import Connection


class Message(IntEnum):
    """What a client can tell the board. Each is the `Board` method of that name."""

    POST = 0
    WAIT = 1
    WITHDRAW = 2
    BEGIN_BACKWARD = 3
    FAIL = 4
    RESUME = 5
    FINISH = 6
    LEAVE = 7


class BoardServer:
    """The board, behind a lock, with a connection to each rank's client."""

    def __init__(self, ranks: int) -> None:
        self._board = board = Board(ranks, self._reply)
        self._lock = threading.Lock()
        self._clients: dict[int, Connection] = {}
        self._handlers: dict[Message, Callable[..., None]] = {
            Message.POST: board.post,
            Message.WAIT: board.wait,
            Message.WITHDRAW: board.withdraw,
            Message.BEGIN_BACKWARD: board.begin_backward,
            Message.FAIL: board.fail,
            Message.RESUME: board.resume,
            Message.FINISH: board.finish,
            Message.LEAVE: board.leave,
        }

    def serve(self, rank: int, client: Connection) -> None:
        """Take one rank's messages until it goes. Each rank has a thread of its own for this."""
        self._clients[rank] = client
        try:
            while True:
                message, *arguments = client.receive()
                with self._lock:
                    self._handlers[message](rank, *arguments)
        finally:
            with self._lock:
                self._board.leave(rank)

    def _reply(self, rank: int, reply: Reply, detail: object) -> None:
        with suppress(OSError, KeyError):  # its own thread will find that it has gone
            self._clients[rank].send([reply, detail])
