"""One rank's side of the agreement. All the engines on a process group share one."""

import atexit
import os
import sys
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from anyzero.comm import collective_timeout
from anyzero.errors import CommunicationError
from anyzero.zero.agreement._torch_private import collectives_started
from anyzero.zero.agreement.board import PATIENCE_SECONDS, Kind, Post, Reply, describe_wait
from anyzero.zero.agreement.lockstep import Lockstep
from anyzero.zero.agreement.peer_fetch import Borrower
from anyzero.zero.agreement.server import Office
from anyzero.zero.agreement.subjects import Subject, Subjects
from anyzero.zero.agreement.wire import Connection, Introduction

_SILENT_BOARD_SECONDS = 10
BENEFIT_OF_DOUBT_SECONDS = 10
"""How long a reduction waits for a rank in backward that shows no sign of waiting for us."""
LINGER_SECONDS = 120
"""How long a rank whose program has ended stays, after the last time that it lent a shard."""
_LONGEST_ERROR = 2000

_members: "weakref.WeakSet[Member]" = weakref.WeakSet()


class Member(Lockstep):
    def __init__(self, rank: int, ranks: int, host: str, group: Any) -> None:
        self._subjects = Subjects(rank)
        self._rank, self._ranks, self._group = rank, ranks, weakref.ref(group)
        self._office = Office(host, ranks, self._subjects)
        self._has_failed = False
        self.introduction = self._office.listener.introduction
        weakref.finalize(self, self._office.listener.close).atexit = False

    def join(self, everyone: Sequence[Introduction]) -> None:
        timeout = collective_timeout().total_seconds()
        self._board = Connection.to(everyone[0], self._rank, timeout)
        self._borrower = Borrower(self._rank, everyone, timeout)
        weakref.finalize(self, self._board.close).atexit = False
        _members.add(self)
        atexit.unregister(_take_leave)
        atexit.register(_take_leave)  # last, so that it runs before any process group is destroyed

    def enrol(self, subject: Subject) -> int:
        return self._subjects.add(subject)

    def request(
        self, kind: Kind, about: str, subject: int = -1, order: int = 0, may_go_alone: bool = False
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
                if is_overdue or self._borrower.is_awaited_by(detail):
                    return False
            elif reply == Reply.REFUSED:
                raise CommunicationError(detail)
            elif reply == Reply.BROKEN:
                self.broken_by = detail
            else:
                if kind == Kind.CALL:
                    self._borrower.hang_up()
                return reply == Reply.GRANTED
        raise CommunicationError(describe_wait(self._rank, about, self.broken_by))

    def borrow(self, subject: int, about: str, parts: Mapping[int, torch.Tensor]) -> None:
        self._borrower.borrow(subject, about, parts)

    def raise_if_broken(self, about: str) -> None:
        # Unasked, the board says nothing else.
        if self.broken_by is None and self._board.has_message(within_seconds=2):
            self.broken_by = self._reply(about)[1]
        if self.broken_by:
            raise CommunicationError(describe_wait(self._rank, about, self.broken_by))

    def begin_backward(self) -> None:
        self._has_failed = False
        self._tell("begin_backward")

    @contextmanager
    def reporting(self, where: str) -> Iterator[None]:
        if self._has_failed:
            self._has_failed = False
            self._tell("resume")
        try:
            yield
        except BaseException as error:
            if not self._has_failed and not isinstance(error, CommunicationError):
                self._has_failed = True
                self._tell("fail", _describe(error, where))
            raise

    def take_leave(self) -> None:
        """The others may still be running a model that needs this rank's shards."""
        if error := getattr(sys, "last_value", None):
            self._leave(None if self._has_failed else _describe(error, "its program"))
        elif self.has_shards and not self._has_failed and self.broken_by is None:
            self._tell("finish")
            lender, start = self._office.lender, time.monotonic()
            others = [rank for rank in range(self._ranks) if rank != self._rank]
            while not self._board.has_message(within_seconds=3):
                is_idle = time.monotonic() > max(start, lender.last_loan) + LINGER_SECONDS
                if is_idle or any(map(self._borrower.is_awaited_by, others)):
                    break
        else:
            self._leave(None)

    def _post(self, post: Post) -> tuple[int, Any]:
        self._tell("post", *post)
        start, timeout = time.monotonic(), collective_timeout().total_seconds()
        try:
            while not self._board.has_message(PATIENCE_SECONDS):
                waited = time.monotonic() - start
                if waited > timeout + _SILENT_BOARD_SECONDS:
                    return Reply.BROKEN, f"rank 0 has not answered for {timeout:g} s"
                self._tell("wait", waited, timeout)
        except BaseException as interruption:
            self._withdraw(post, interruption)
            raise
        return self._reply(post.about)

    def _withdraw(self, post: Post, interruption: BaseException) -> None:
        """Stay in step after Ctrl-C, so that the program can still save."""
        self._tell("withdraw")
        has_answer = self._board.has_message(_SILENT_BOARD_SECONDS)
        reply, detail = self._reply(post.about) if has_answer else (Reply.BROKEN, -1)
        if reply == Reply.SERVE or (reply == Reply.GRANTED and post.subject >= 0):
            self._serve(detail, post.about)
        elif reply == Reply.BROKEN or (reply == Reply.GRANTED and post.kind == Kind.CALL):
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
            self._tell("leave", cause)
            self._board.has_message(1)  # rank 0 must not exit before its board has told the rest

    def _tell(self, *message: object) -> None:
        with suppress(OSError):  # the board's last words, or its silence, are read as the reply
            self._board.send(message)


def _describe(error: BaseException, where: str) -> str:
    return f"raised {type(error).__name__} in {where}: {error}"[:_LONGEST_ERROR]


def _take_leave() -> None:
    for member in list(_members):
        member.take_leave()


os.register_at_fork(after_in_child=_members.clear)
