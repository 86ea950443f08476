"""What a rank does for the others in the background: it lends, and rank 0 also keeps the board."""

import threading
from contextlib import suppress

from anyzero.zero.agreement import peer_fetch as loans
from anyzero.zero.agreement.board import Board, Reply
from anyzero.zero.agreement.subjects import Subjects
from anyzero.zero.agreement.wire import Connection, Listener


class Office:
    def __init__(self, host: str, ranks: int, subjects: Subjects) -> None:
        self.lender = loans.Lender(subjects)
        self._board, self._lock = Board(ranks, self._reply), threading.Lock()
        self._members: dict[int, Connection] = {}
        self.listener = Listener(host, self._serve)

    def _serve(self, greeting: str | int, caller: Connection) -> None:
        if greeting == loans.GREETING:
            self.lender.serve(caller)
        else:
            self._serve_member(int(greeting), caller)

    def _serve_member(self, rank: int, member: Connection) -> None:
        self._members[rank] = member
        try:
            while True:
                message, *arguments = member.receive()
                with self._lock:
                    getattr(self._board, message)(rank, *arguments)
        finally:
            with self._lock:
                self._board.leave(rank)

    def _reply(self, rank: int, reply: Reply, detail: object) -> None:
        with suppress(OSError, KeyError):  # its own thread will find that it has gone
            self._members[rank].send([reply, detail])
