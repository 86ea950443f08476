"""One rank's side of the board."""

import atexit
import logging
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from anyzero._torch_private import in_backward
from anyzero.errors import CommunicationError
from anyzero.hal.collectives import Group, collective_timeout
from anyzero.mesh.activity import Activity
from anyzero.mesh.stopwatch import Stopwatch
from anyzero.zero.agreement.agent import Agent
from anyzero.zero.agreement.board import RECOVERY_SECONDS
from anyzero.zero.agreement.interface import (
    Request,
    RequestKind,
    Subject,
    describe_error,
    describe_wait,
)
from anyzero.zero.agreement.messages import PATIENCE_SECONDS, Message, Post, Reply
from anyzero.zero.agreement.peer_fetch import GREETING, PartitionClient, PartitionServer, Subjects
from anyzero.zero.agreement.schedule import Entry, History
from anyzero.zero.agreement.server import BoardServer, Relay, relay_of
from anyzero.zero.agreement.wire import Connection, Introduction, Listener

_SILENT_BOARD_SECONDS = 10
LINGER_SECONDS = 120
"""How long a rank whose program has ended stays, after the last time that it lent a shard."""
_LINGER_CHECK_SECONDS = 3
_BORROWING = (
    "Rank %d is running the model while another rank waits for it elsewhere, so it borrows the "
    "shards through host memory. That is right, but slower than if every rank ran the model."
)

_clients: "weakref.WeakSet[BoardClient]" = weakref.WeakSet()


class BoardClient:
    """The agreement of ranks that may take different paths.

    A request that is next on an open schedule is granted at once. Any other goes to the board.
    It also starts this rank's servers: every rank lends partitions, and some relay messages.
    """

    waits_for_ranks = True

    def __init__(self, rank: int, ranks: int, host: str, group: Any, private_group: Group) -> None:
        """Without a `private_group` it proposes no schedule, which could pair with users' calls."""
        self._rank, self._ranks, self.private_group = rank, ranks, private_group
        self.broken_by: str | None = None
        self._subjects, self._history, self._activity = Subjects(rank), History(), Activity(group)
        self._has_failed = self._expects_borrowers = self._has_borrowed = False
        self._collectives_when_alone: dict[str, int] | None = None
        self._partition_server = PartitionServer(self._subjects)
        self._relay, board = Relay(rank, ranks), BoardServer(ranks)
        if rank == 0:
            self._relay.attach(board)
        listener = Listener(host, partial(_serve, self._partition_server, self._relay, board))
        self.introduction = listener.introduction
        weakref.finalize(self, listener.close).atexit = False

    def join(self, everyone: Sequence[Introduction]) -> None:
        rank, relay = self._rank, relay_of(self._rank)
        if rank == relay and rank > 0:
            self._relay.connect(self._connect(everyone[0], ["relay", rank]))
        line = self._connect(everyone[relay], ["rank", rank])
        line.receive()
        self._agent = Agent(line, relay, self._subjects, self._activity)
        self._partition_client = PartitionClient(rank, everyone)
        _clients.add(self)
        atexit.unregister(_take_leave)
        atexit.register(_take_leave)  # last, so that it runs before any process group is destroyed

    @property
    def is_alone(self) -> bool:
        when_alone = self._collectives_when_alone
        return when_alone is not None and when_alone == self._activity.collectives()

    def enrol(self, subject: Subject) -> int:
        return self._subjects.add(subject)

    def expect_borrowers(self) -> None:
        self._expects_borrowers = True

    def ask(self, request: Request, start: Callable[[], None]) -> bool:
        wanted = Entry(request.subject, self._activity.total())
        commitment = self._agent.commitment
        self._resume()
        self._activity.note_request()
        with self._agent.turn:
            is_scheduled = commitment.next_entry() == wanted and commitment.claim()
            is_granted = is_scheduled or self._wait_for_turn(request, wanted)
            if is_granted:
                start()
        self._history.record(*wanted)
        self._collectives_when_alone = None if is_granted else self._activity.collectives()
        return is_granted

    def meet(self, request: Request) -> None:
        self._resume()
        self._activity.is_in_backward, self._collectives_when_alone = False, None
        self._activity.note_request()
        self._history.end_pass()
        with self._agent.turn:
            self._wait_for_turn(request, Entry(-1, self._activity.total()))
        if request.kind == RequestKind.CALL:
            self._partition_client.hang_up()

    def borrow(self, subject: int, about: str, partitions: Mapping[int, torch.Tensor]) -> None:
        if not self._has_borrowed:
            self._has_borrowed = True
            logging.getLogger("anyzero").warning(_BORROWING, self._rank)
        self._partition_client.borrow(subject, about, partitions)

    def raise_if_broken(self, about: str, within_seconds: float = 2) -> None:
        if self.broken_by is None and self._agent.is_broken.wait(within_seconds):
            self.broken_by = self._agent.broken_by
        if self.broken_by:
            raise CommunicationError(describe_wait(self._rank, about, self.broken_by))

    def note_wait(self, change: int) -> None:
        self._activity.own_waits += change

    def end_forward(self) -> None:
        self._history.end_pass()
        # After an error there may be no memory to serve with, so that is left to the agent.
        if self._agent.commitment.is_binding and sys.exc_info()[1] is None:
            self._agent.leave_schedule()

    def begin_backward(self) -> None:
        self._resume()
        self._activity.is_in_backward = True

    @contextmanager
    def reporting(self, where: str) -> Iterator[None]:
        self._resume()
        try:
            yield
        except BaseException as error:
            self._activity.has_stopped, self._activity.is_in_backward = True, False
            self._history.forget_pass()
            if not self._has_failed and not isinstance(error, CommunicationError):
                self._has_failed = True
                self._agent.tell(Message.FAIL, describe_error(error, where))
            raise

    def catch_up(self) -> None:
        if self._agent.commitment.is_binding and not in_backward():
            self._history.forget_pass()
            self._agent.leave_schedule()
        for subject in filter(None, map(self._subjects.get, list(self._agent.served_aside))):
            subject.take_in()

    def keep_promise(self, subject: int, about: str) -> None:
        with self.leaving_on_error(about):
            self._agent.serve_aside(subject)

    @contextmanager
    def leaving_on_error(self, about: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._leave(describe_error(error, about))
            raise

    def take_leave(self) -> None:
        """At exit. Stay while the others still run a model that needs this rank's partitions."""
        self._activity.has_stopped = True
        error = getattr(sys, "last_value", None)
        self._free_the_others()
        if self._expects_borrowers and not (error or self._has_failed or self.broken_by):
            self._agent.tell(Message.FINISH)
            self._linger()
        is_news = error is not None and not self._has_failed
        self._leave(describe_error(error, "its program") if error and is_news else None)

    # ---- Requests that the schedule does not grant at once ---------------------------------------

    def _wait_for_turn(self, request: Request, wanted: Entry) -> bool:
        """Serve the other ranks until the request is granted. False if it is to go alone."""
        commitment = self._agent.commitment
        while self.broken_by is None:
            entry = commitment.next_entry()
            if entry == wanted and commitment.claim():
                return True
            if entry and commitment.is_owing:
                # On a device, their entry waits behind a collective that we have yet to start.
                if request.may_go_alone and entry.collectives > wanted.collectives:
                    return False
                self._serve_owed(entry, wanted, request.about)
                continue
            if request.subject < 0 and self._agent.served_aside:
                self._make_up()
                continue
            reply, detail = self._post(request, is_scheduled=entry == wanted)
            if reply == Reply.SERVE:
                self._serve(detail, request.about)
            elif reply == Reply.REFUSED:
                raise CommunicationError(detail)
            elif reply == Reply.BROKEN:
                self.broken_by = detail
            elif reply != Reply.CATCH_UP and (reply != Reply.MET or detail == request.kind):
                return reply != Reply.GO_ALONE
        raise CommunicationError(describe_wait(self._rank, request.about, self.broken_by))

    def _serve_owed(self, entry: Entry, wanted: Entry, about: str) -> None:
        with self.leaving_on_error(about):
            self._agent.commitment.claim()
            if entry.collectives < wanted.collectives:  # compute may be waiting for the others
                self._agent.serve_aside(entry.subject)
            else:
                self._subjects[entry.subject].serve()

    def _make_up(self) -> None:
        """No meeting may pass while a gradient that was served aside still has to be reduced."""
        subjects = sorted(self._agent.served_aside)
        self._agent.served_aside.clear()
        for subject in filter(None, map(self._subjects.get, subjects)):
            subject.make_up()
        self._history.forget_pass()

    def _post(self, request: Request, is_scheduled: bool) -> tuple[int, Any]:
        agent, activity, proposal = self._agent, self._activity, None
        if self.private_group is not None:
            rest = agent.commitment.rest()
            proposal = rest if is_scheduled else self._history.propose(request.subject)
        agent.proposal = proposal
        post = Post(
            is_unscheduled=not is_scheduled,
            **request._asdict(),
            collectives=activity.job_collectives(),
            entries_left=agent.commitment.entries_left,
            proposal=proposal.digest if proposal else 0,
            was_alone=self.is_alone,
        )
        agent.tell(Message.POST, *post)
        clock, timeout = Stopwatch(), collective_timeout().total_seconds()
        try:
            while not (answer := self._reply(PATIENCE_SECONDS)):
                if (waited := clock.seconds()) > timeout + _SILENT_BOARD_SECONDS:
                    relay = relay_of(self._rank)
                    servers = f"rank {relay} or rank 0" if 0 < relay < self._rank else "rank 0"
                    return Reply.BROKEN, f"{servers} has not answered for {timeout:g} s"
                agent.remind(Message.WAIT, waited, timeout)
        except BaseException as interruption:
            self._withdraw(request, interruption)
            raise
        return answer

    def _withdraw(self, request: Request, interruption: BaseException) -> None:
        """Stay in step after Ctrl-C, so that the program can still save."""
        self._agent.tell(Message.WITHDRAW)
        reply, detail = self._reply(_SILENT_BOARD_SECONDS) or (Reply.BROKEN, -1)
        if reply in (Reply.SERVE, Reply.GRANTED, Reply.OPENED):
            self._serve(detail, request.about)
        elif reply == Reply.BROKEN or (reply, detail) == (Reply.MET, RequestKind.CALL):
            self._leave(describe_error(interruption, request.about))

    def _reply(self, within_seconds: float) -> tuple[int, Any] | None:
        with suppress(queue.Empty):
            return self._agent.replies.get(timeout=within_seconds)
        return None

    def _serve(self, subject: int, about: str) -> None:
        with self.leaving_on_error(about):
            self._subjects[subject].serve()

    # ---- Failing and leaving ---------------------------------------------------------------------

    def _resume(self) -> None:
        self._activity.has_stopped = False
        if self._has_failed:
            self._has_failed = False
            self._agent.tell(Message.RESUME)

    def _linger(self) -> None:
        """It counts its waits, and reads no clock, since the job may be suspended meanwhile."""
        server, loans, idle_seconds = self._partition_server, 0, 0
        others = [rank for rank in range(self._ranks) if rank != self._rank]
        while idle_seconds < LINGER_SECONDS and not self._reply(_LINGER_CHECK_SECONDS):
            idle_seconds = idle_seconds + _LINGER_CHECK_SECONDS if server.loans == loans else 0
            loans = server.loans
            if any(map(self._partition_client.is_awaited_by, others)):
                return

    def _free_the_others(self) -> None:
        """Serve what they have started, but not for long: a library may never notice a death."""
        if self._agent.commitment.is_binding and self.broken_by is None:
            serving = threading.Thread(target=self._agent.leave_schedule, daemon=True)
            with suppress(RuntimeError):  # some versions of Python start no thread at exit
                serving.start()
                serving.join(RECOVERY_SECONDS)
        elif self._agent.turn.acquire(timeout=RECOVERY_SECONDS):  # the agent may be serving
            self._agent.turn.release()

    def _leave(self, cause: str | None) -> None:
        if self.broken_by is None:
            self.broken_by = f"it {cause or 'has left'}"
            self._agent.commitment.freeze()
            self._agent.leave(cause)

    def _connect(self, server: Introduction, greeting: list[Any]) -> Connection:
        try:
            line = Connection.to(server, greeting, collective_timeout().total_seconds())
        except OSError as error:
            raise ConnectionError(f"{server.host}, port {server.port}: {error}") from error
        weakref.finalize(self, line.close).atexit = False
        return line


def _serve(
    partitions: PartitionServer, relay: Relay, board: BoardServer, greeting: Any, caller: Connection
) -> None:
    match greeting:
        case ["rank", rank]:
            relay.serve(rank, caller)
        case ["relay", rank]:
            board.serve(rank, caller)
        case _ if greeting == GREETING:
            partitions.serve(caller)


def _take_leave() -> None:
    for client in list(_clients):
        client.take_leave()


os.register_at_fork(after_in_child=_clients.clear)
