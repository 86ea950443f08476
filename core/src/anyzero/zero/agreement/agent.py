"""A thread that listens to the board, and acts for a rank whose program is somewhere else."""

import queue
import threading
import time
from contextlib import suppress
from typing import Any

import torch

from anyzero.hal.collectives import collective_timeout
from anyzero.mesh.activity import Activity
from anyzero.mesh.stopwatch import Stopwatch
from anyzero.zero.agreement.board import RECOVERY_SECONDS
from anyzero.zero.agreement.interface import describe_error
from anyzero.zero.agreement.messages import PATIENCE_SECONDS, Message, Reply, Report
from anyzero.zero.agreement.peer_fetch import Subjects
from anyzero.zero.agreement.schedule import Commitment, Proposal
from anyzero.zero.agreement.server import describe_loss_of
from anyzero.zero.agreement.wire import Connection, in_background


class Agent:
    """This rank's end of its connection to the board.

    It applies what the board says to the `commitment` in the order of its saying, and then hands
    the answers to requests on as `replies`.
    """

    def __init__(
        self, board: Connection, relay: int, subjects: Subjects, activity: Activity
    ) -> None:
        self.commitment = Commitment()
        self.replies = queue.SimpleQueue[tuple[int, Any]]()
        self.proposal: Proposal | None = None
        """What the open request proposes."""
        self.turn = threading.RLock()
        """Held by whichever thread is starting the engine's collectives, so they keep one order."""
        self.served_aside: set[int] = set()
        self.broken_by = ""
        self.is_broken = threading.Event()
        self._board, self._relay, self._subjects = board, relay, subjects
        self._activity = activity
        self._sending = threading.Lock()
        self._collectives_at_opening = 0
        in_background(self._listen)

    def tell(self, message: Message, *arguments: object) -> None:
        with self._sending, suppress(OSError):  # the board's last words, or its silence, say why
            self._board.send([message, *arguments])

    def remind(self, message: Message, *arguments: object) -> None:
        """As `tell`, for what will be said again. A frozen board reads nothing."""
        with suppress(ValueError):  # the connection is closed
            if self._board.has_room():
                self.tell(message, *arguments)

    def leave(self, cause: str | None) -> None:
        self.tell(Message.LEAVE, cause)
        self.is_broken.wait(1)  # a server's rank must not exit before it has told the rest

    def serve_aside(self, subject: int) -> None:
        """A program that has run out of memory may be about to free some, so it tries again."""
        deadline = time.monotonic() + RECOVERY_SECONDS
        while True:
            try:
                self._subjects[subject].serve_aside()
                break
            except torch.OutOfMemoryError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(PATIENCE_SECONDS)
        self.served_aside.add(subject)

    def leave_schedule(self) -> None:
        """Close it, and serve what the other ranks have started. The rest will need the board."""
        with self.turn:
            self.tell(Message.CLOSE)
            clock, timeout = Stopwatch(), collective_timeout().total_seconds()
            while not self.commitment.wait_until_closed(PATIENCE_SECONDS):
                if self.is_broken.is_set() or clock.seconds() > timeout:
                    return  # the next request raises
            self._serve_what_is_owed()

    def _listen(self) -> None:
        requests = -1
        try:
            while not self.is_broken.is_set():
                if self._board.has_message(PATIENCE_SECONDS):
                    self._take(*self._board.receive())
                    continue
                if requests == self._activity.requests and self.commitment.is_binding:
                    self._keep_watch()
                requests = self._activity.requests
        except OSError:
            self._take(Reply.BROKEN, describe_loss_of(self._relay))
        except Exception as error:  # or the board would wait for its answer
            self.tell(Message.LEAVE, cause := describe_error(error, "its agent"))
            self._take(Reply.BROKEN, f"it {cause}")

    def _keep_watch(self) -> None:
        """The program has paused in mid-schedule. If it is only slow, nothing is said."""
        if self._activity.total() != self._collectives_at_opening or any(self._activity.look()):
            self.remind(Message.SUSPECT)

    def _has_overtaken_entry(self) -> bool:
        """Whether the script has started a collective that the others start only after the entry.

        On a device their hosts may have started that too, so that no count shows who is waiting.
        """
        entry = self.commitment.next_entry() if self.commitment.is_owing else None
        return entry is not None and entry.collectives < self._activity.total()

    def _take(self, reply: int, detail: Any) -> None:
        commitment, activity = self.commitment, self._activity
        match reply:
            case Reply.ROLL_CALL:
                if self._has_overtaken_entry():
                    in_background(self._serve_what_is_owed)
                left, counts = commitment.freeze(), activity.collectives()
                report = Report(left, counts, *activity.look(), activity.is_in_backward)
                return self.tell(Message.REPORT, *report)
            case Reply.CLOSED:
                return commitment.close(detail)
            case Reply.SERVE_ASIDE:  # on another thread, since this one must go on listening
                return in_background(self._serve_what_is_owed)
            case Reply.OPENED:
                assert self.proposal is not None
                self._collectives_at_opening = activity.total()
                commitment.open(self.proposal, self._collectives_at_opening)
            case Reply.GRANTED | Reply.SERVE:
                commitment.follow(detail)
            case Reply.MET:
                commitment.follow(-1)
                activity.note_meeting()
            case Reply.BROKEN:
                commitment.freeze()
                self.broken_by = detail
                self.is_broken.set()
        return self.replies.put((reply, detail))

    def _serve_what_is_owed(self) -> None:
        if not self.turn.acquire(blocking=False):  # the program has come back, and will do it
            return
        try:
            while self.commitment.is_owing and (entry := self.commitment.next_entry()):
                # On a device, their entry waits behind a collective that we have yet to start.
                if entry.collectives > self._activity.total():
                    return
                self.commitment.claim()
                self.serve_aside(entry.subject)
        except BaseException as error:  # the ranks are out of step for good
            self.leave(describe_error(error, "a collective that other ranks had started"))
            if not isinstance(error, Exception):
                raise
        finally:
            self.turn.release()
