"""One rank's side of the board."""

import atexit
import os
import sys
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from anyzero.errors import CommunicationError
from anyzero.hal.collectives import collective_timeout
from anyzero.mesh.stopwatch import Stopwatch
from anyzero.zero.agreement._torch_private import collectives_started
from anyzero.zero.agreement.board import PATIENCE_SECONDS, Post, Reply
from anyzero.zero.agreement.interface import RequestKind, Subject, describe_wait
from anyzero.zero.agreement.peer_fetch import GREETING, PartitionClient, PartitionServer, Subjects
from anyzero.zero.agreement.server import BoardServer, Message
from anyzero.zero.agreement.wire import Connection, Introduction, Listener

_SILENT_BOARD_SECONDS = 10
BENEFIT_OF_DOUBT_SECONDS = 10
"""How long a reduction waits for a rank in backward that shows no sign of waiting for us."""
LINGER_SECONDS = 120
"""How long a rank whose program has ended stays, after the last time that it lent a shard."""
_LINGER_CHECK_SECONDS = 3
_LONGEST_ERROR = 2000

_clients: "weakref.WeakSet[BoardClient]" = weakref.WeakSet()


class BoardClient:
    """The agreement of ranks that may take different paths. It asks the board for each collective.

    It also starts this rank's servers: every rank lends partitions, and rank 0 keeps the board.
    """

    waits_for_ranks = True

    def __init__(self, rank: int, ranks: int, host: str, group: Any) -> None:
        self._subjects = Subjects(rank)
        self._rank, self._ranks, self._group = rank, ranks, weakref.ref(group)
        self.broken_by: str | None = None
        self._has_failed = self._expects_borrowers = False
        self._partition_server = PartitionServer(self._subjects)
        listener = Listener(host, partial(_serve, self._partition_server, BoardServer(ranks)))
        self.introduction = listener.introduction
        weakref.finalize(self, listener.close).atexit = False

    def join(self, everyone: Sequence[Introduction]) -> None:
        timeout = collective_timeout().total_seconds()
        self._board = Connection.to(everyone[0], self._rank, timeout)
        self._partition_client = PartitionClient(self._rank, everyone)
        weakref.finalize(self, self._board.close).atexit = False
        _clients.add(self)
        atexit.unregister(_take_leave)
        atexit.register(_take_leave)  # last, so that it runs before any process group is destroyed

    def enrol(self, subject: Subject) -> int:
        return self._subjects.add(subject)

    def expect_borrowers(self) -> None:
        self._expects_borrowers = True

    def request(
        self,
        kind: RequestKind,
        about: str,
        subject: int = -1,
        order: int = 0,
        may_go_alone: bool = False,
    ) -> bool:
        self._has_failed, start = False, time.monotonic()
        while self.broken_by is None:
            collectives = collectives_started(group) if (group := self._group()) else 0
            post = Post(kind, order, subject, about, may_go_alone, collectives)
            reply, detail = self._post(post)
            if reply == Reply.SERVE:
                self._serve(detail, about)
            elif reply == Reply.SUSPECT:
                is_overdue = time.monotonic() - start > BENEFIT_OF_DOUBT_SECONDS
                if is_overdue or self._partition_client.is_awaited_by(detail):
                    return False
            elif reply == Reply.REFUSED:
                raise CommunicationError(detail)
            elif reply == Reply.BROKEN:
                self.broken_by = detail
            else:
                if kind == RequestKind.CALL:
                    self._partition_client.hang_up()
                return reply == Reply.GRANTED
        raise CommunicationError(describe_wait(self._rank, about, self.broken_by))

    def borrow(self, subject: int, about: str, partitions: Mapping[int, torch.Tensor]) -> None:
        self._partition_client.borrow(subject, about, partitions)

    def raise_if_broken(self, about: str, within_seconds: float = 2) -> None:
        # Unasked, the board says nothing else.
        if self.broken_by is None and self._board.has_message(within_seconds):
            self.broken_by = self._reply(about)[1]
        if self.broken_by:
            raise CommunicationError(describe_wait(self._rank, about, self.broken_by))

    def begin_backward(self) -> None:
        self._has_failed = False
        self._tell(Message.BEGIN_BACKWARD)

    @contextmanager
    def reporting(self, where: str) -> Iterator[None]:
        if self._has_failed:
            self._has_failed = False
            self._tell(Message.RESUME)
        try:
            yield
        except BaseException as error:
            if not self._has_failed and not isinstance(error, CommunicationError):
                self._has_failed = True
                self._tell(Message.FAIL, _describe(error, where))
            raise

    def take_leave(self) -> None:
        """At exit. Stay while the others still run a model that needs this rank's partitions."""
        if error := getattr(sys, "last_value", None):
            self._leave(None if self._has_failed else _describe(error, "its program"))
        elif self._expects_borrowers and not self._has_failed and self.broken_by is None:
            self._tell(Message.FINISH)
            self._linger()
        else:
            self._leave(None)

    def _linger(self) -> None:
        """It counts its waits, and reads no clock, since the job may be suspended meanwhile."""
        server, loans, idle_seconds = self._partition_server, 0, 0
        others = [rank for rank in range(self._ranks) if rank != self._rank]
        while idle_seconds < LINGER_SECONDS and not self._board.has_message(_LINGER_CHECK_SECONDS):
            idle_seconds = idle_seconds + _LINGER_CHECK_SECONDS if server.loans == loans else 0
            loans = server.loans
            if any(map(self._partition_client.is_awaited_by, others)):
                return

    def _post(self, post: Post) -> tuple[int, Any]:
        self._tell(Message.POST, *post)
        clock, timeout = Stopwatch(), collective_timeout().total_seconds()
        try:
            while not self._board.has_message(PATIENCE_SECONDS):
                waited = clock.seconds()
                if waited > timeout + _SILENT_BOARD_SECONDS:
                    return Reply.BROKEN, f"rank 0 has not answered for {timeout:g} s"
                if self._board.has_room():  # a frozen rank 0 reads nothing
                    self._tell(Message.WAIT, waited, timeout)
        except BaseException as interruption:
            self._withdraw(post, interruption)
            raise
        return self._reply(post.about)

    def _withdraw(self, post: Post, interruption: BaseException) -> None:
        """Stay in step after Ctrl-C, so that the program can still save."""
        self._tell(Message.WITHDRAW)
        has_answer = self._board.has_message(_SILENT_BOARD_SECONDS)
        reply, detail = self._reply(post.about) if has_answer else (Reply.BROKEN, -1)
        if reply == Reply.SERVE or (reply == Reply.GRANTED and post.subject >= 0):
            self._serve(detail, post.about)
        elif reply == Reply.BROKEN or (reply == Reply.GRANTED and post.kind == RequestKind.CALL):
            self._leave(_describe(interruption, post.about))

    def _reply(self, about: str) -> tuple[int, Any]:
        with self._leaving_on_error(about):
            try:
                reply, detail = self._board.receive()
            except OSError:
                return Reply.BROKEN, "rank 0 died or left. Its output has the cause"
        return reply, detail

    def _serve(self, subject: int, about: str) -> None:
        with self._leaving_on_error(about):
            self._subjects[subject].serve()

    @contextmanager
    def _leaving_on_error(self, about: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._leave(_describe(error, about))  # the ranks are out of step for good
            raise

    def _leave(self, cause: str | None) -> None:
        if self.broken_by is None:
            self.broken_by = f"it {cause or 'has left'}"
            self._tell(Message.LEAVE, cause)
            self._board.has_message(1)  # rank 0 must not exit before its board has told the rest

    def _tell(self, message: Message, *arguments: object) -> None:
        with suppress(OSError):  # the board's last words, or its silence, are read as the reply
            self._board.send([message, *arguments])


def _serve(
    partitions: PartitionServer, board: BoardServer, greeting: str | int, caller: Connection
) -> None:
    if greeting == GREETING:
        partitions.serve(caller)
    else:
        board.serve(int(greeting), caller)


def _describe(error: BaseException, where: str) -> str:
    return f"raised {type(error).__name__} in {where}: {error}"[:_LONGEST_ERROR]


def _take_leave() -> None:
    for client in list(_clients):
        client.take_leave()


os.register_at_fork(after_in_child=_clients.clear)
