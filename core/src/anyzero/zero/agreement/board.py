"""The rules by which the ranks' requests become one order of collectives. Rank 0 keeps the board.

A rank posts one request and waits. Once all have posted, all carry out the most urgent one. If all
have also proposed the same schedule, that *opens*, and they run it with no further word. A *roll
call* closes it again, and finds out what the ranks that have not posted are doing.

Time changes the order only when a rank is blocked, so equal runs give the same bits.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any

from anyzero.mesh.activity import is_ahead
from anyzero.mesh.stopwatch import Stopwatch
from anyzero.zero.agreement.interface import RequestKind, describe_mismatch, describe_wait
from anyzero.zero.agreement.messages import PATIENCE_SECONDS, Post, Reply, Report

RECOVERY_SECONDS = 5.0
"""How long a rank that raised has, to catch the error and go on."""
_ROLL_CALL_SECONDS_FOR_EACH_RANK = 1e-3  # so that a long wait leaves rank 0 time for its own work


class Board:
    """The ranks' open requests, and what is known of the ranks that have made none.

    Its public methods are the messages that a rank can send.
    """

    def __init__(self, ranks: int, reply: Callable[[Collection[int], Reply, object], None]) -> None:
        self._ranks, self._reply = range(ranks), reply
        self._clock = Stopwatch()
        self._posts: dict[int, Post] = {}
        self._is_schedule_open = False
        self._unstarted: float = math.inf
        """How many entries no rank had started when the schedule was closed."""
        self._reports: dict[int, Report] | None = None
        """The answers so far, during a roll call."""
        self._waiting_at_roll_call: dict[int, Post] = {}
        self._next_roll_call = 0.0
        self._released: set[tuple[int, int]] = set()
        """The ranks that the last roll call let go alone, each with its kind of request."""
        self._raised: dict[int, tuple[str, float]] = {}
        self._failures = Counter[int]()
        """Since the last meeting. A rank that has failed as often as another is not waiting."""
        self._finished: set[int] = set()
        self._is_broken = False

    def post(self, ranks: list[int], *fields: Any) -> None:
        """The same request from each of these ranks."""
        post = Post(*fields)
        for rank in self._raised.keys() & ranks:
            self.resume(rank)
        if post.entries_left > self._unstarted:
            return self._answer(ranks, Reply.CATCH_UP)
        self._posts.update(dict.fromkeys(ranks, post))
        if post.entries_left and self._is_schedule_open:
            return self._call_roll()
        if not post.was_alone:
            self._released.clear()
        elif len(self._posts) < len(self._ranks):
            is_known = self._released.issuperset((rank, post.kind) for rank in ranks)
            if post.may_go_alone and is_known and time.monotonic() < self._next_roll_call:
                return self._answer(ranks, Reply.GO_ALONE)
            return self._call_roll()
        return self._go_on()

    def wait(self, rank: int, seconds: float, timeout: float) -> None:
        """Sent now and then by a rank that has had no reply."""
        if rank not in self._posts:
            return
        if seconds > timeout:
            silent = [r for r in self._ranks if r not in (self._reports or ())]
            self._refuse(
                rank,
                f"{_named(self._missing() or silent)} did not join it within {timeout:g} s. Every "
                "rank must call backward and step. If they are only slow, give init_distributed "
                "a longer timeout",
            )
        else:
            self.suspect(rank)
            self._refuse_those_waiting_in_vain()

    def withdraw(self, rank: int) -> None:
        if rank in self._posts:
            self._answer([rank], Reply.GO_ALONE)

    def suspect(self, rank: int) -> None:
        """Some rank may be blocked."""
        if time.monotonic() >= self._next_roll_call:
            self._call_roll()

    def close(self, rank: int) -> None:
        """The rank's pass has ended before the schedule."""
        if self._is_schedule_open:
            self._call_roll()

    def report(self, rank: int, *fields: Any) -> None:
        assert self._reports is not None
        self._reports[rank] = Report(*fields)
        if len(self._reports) == len(self._ranks):
            reports, self._reports = self._reports, None
            pause = max(PATIENCE_SECONDS / 2, len(reports) * _ROLL_CALL_SECONDS_FOR_EACH_RANK)
            self._next_roll_call = time.monotonic() + pause
            self._close_schedule(reports)
            self._release_those_awaited(reports)
            self._refuse_those_awaited(reports)
            self._go_on()

    def fail(self, rank: int, error: str) -> None:
        self._raised[rank] = error, self._clock.seconds()
        self._failures[rank] += 1

    def resume(self, rank: int) -> None:
        self._raised.pop(rank, None)

    def finish(self, rank: int) -> None:
        """The rank's program has ended, but it still lends its shards."""
        self._finished.add(rank)
        if len(self._finished) == len(self._ranks):
            self._answer(self._ranks, Reply.GRANTED)
        self._refuse_those_waiting_in_vain()

    def leave(self, rank: int, error: str | None = None) -> None:
        if self._is_broken:
            return
        self._is_broken = True
        if error := error or self._raised.get(rank, [None])[0]:
            cause = f"rank {rank} {error}"
        else:
            cause = (
                f"rank {rank} died or left. Its output has the cause; a rank that printed nothing "
                "may have been killed for want of memory"
            )
        # Those that are not waiting yet read it later, when rank 0 may be gone too.
        self._answer(self._ranks, Reply.BROKEN, cause)

    # ---- When all have posted --------------------------------------------------------------------

    def _go_on(self) -> None:
        if len(self._posts) < len(self._ranks):
            self._refuse_those_waiting_in_vain()
        elif self._reports is None:
            self._decide()

    def _decide(self) -> None:
        posts, different = self._posts, set(self._posts.values())
        self._is_schedule_open, self._unstarted = False, math.inf
        are_counts_equal = len({post.collectives for post in different}) == 1
        if not are_counts_equal and (alone := [r for r, p in posts.items() if p.may_go_alone]):
            # A user's collective is under way on some ranks only, and ours might wait behind it.
            return self._answer(alone, Reply.GO_ALONE)
        first = min(different)
        if first.kind >= RequestKind.END_OF_BACKWARD:
            return self._meet(first, different)
        proposals = {(post.subject, post.proposal) for post in different}
        if first.proposal and len(proposals) == 1 and are_counts_equal:
            self._is_schedule_open = True
            return self._answer(self._ranks, Reply.OPENED, first.subject)
        asking = [rank for rank, post in posts.items() if post.subject == first.subject]
        self._answer(asking, Reply.GRANTED, first.subject)
        return self._answer(list(posts), Reply.SERVE, first.subject)

    def _meet(self, first: Post, different: set[Post]) -> None:
        posts = self._posts
        self._failures.clear()
        if first.kind == RequestKind.CALL and any(post.about != first.about for post in different):
            other = next(rank for rank in self._ranks if posts[rank].about != posts[0].about)
            mismatch = describe_mismatch(posts[0].about, other, posts[other].about)
            self._answer(self._ranks, Reply.REFUSED, mismatch)
        else:  # a rank that is already in its next call posts that again
            self._answer(self._ranks, Reply.MET, first.kind)

    # ---- When some have not ----------------------------------------------------------------------

    def _call_roll(self) -> None:
        if self._reports is None and not self._is_broken:
            self._reports, self._waiting_at_roll_call = {}, dict(self._posts)
            self._reply(self._ranks, Reply.ROLL_CALL, None)

    def _close_schedule(self, reports: dict[int, Report]) -> None:
        """What any rank has started cannot be withdrawn, so all the others must join it."""
        leader = min(reports.values(), key=lambda report: report.entries_left)
        if self._is_schedule_open:
            self._is_schedule_open, self._unstarted = False, leader.entries_left
            self._reply(self._ranks, Reply.CLOSED, self._unstarted)
        behind = {
            r: reports[r] for r in self._missing() if reports[r].entries_left > self._unstarted
        }
        self._reply(_waiting_for(leader, behind), Reply.SERVE_ASIDE, None)
        posted = [rank for rank, post in self._posts.items() if post.entries_left > self._unstarted]
        self._answer(posted, Reply.CATCH_UP)

    def _release_those_awaited(self, reports: dict[int, Report]) -> None:
        """A rank goes alone only if one that it waits for is blocked, and not merely late."""
        # Most reports are alike, and comparing every rank with every other would take too long.
        unlike = {str(reports[rank]): rank for rank in self._missing()}
        missing = {rank: reports[rank] for rank in unlike.values()}
        self._released.clear()
        for rank, post in self._waiting_at_roll_call.items():
            if post.may_go_alone and self._posts.get(rank) is post:
                blocked = [reports[other] for other in _waiting_for(reports[rank], missing)]
                # Only a rank that is in backward can be waiting for one that has a gradient.
                if any(post.kind == RequestKind.GATHER or b.is_in_backward for b in blocked):
                    self._released.add((rank, post.kind))
                    self._answer([rank], Reply.GO_ALONE)

    def _refuse_those_awaited(self, reports: dict[int, Report]) -> None:
        absent = self._missing()
        for rank, post in self._waiting_at_roll_call.items() if absent else ():
            is_waiting = post.gives_up and self._posts.get(rank) is post
            if is_waiting and all(_is_stuck(reports[other], reports[rank]) for other in absent):
                self._refuse(
                    rank,
                    f"rank {absent[0]} waits in a collective of the script's. Every rank must "
                    "make this call, for the same parameters in the same order",
                )

    def _refuse_those_waiting_in_vain(self) -> None:
        absent = sorted((self._raised.keys() | self._finished) - self._posts.keys())
        for rank, post in list(self._posts.items()) if absent else ():
            if post.kind == RequestKind.GATHER:  # which can borrow
                continue
            if obstacles := [why for other in absent if (why := self._why_not(other, rank))]:
                self._refuse(rank, obstacles[0])
                self._failures[rank] = max(self._failures.values(), default=0)  # it is told once

    def _why_not(self, rank: int, waiting: int) -> str | None:
        """Why a rank is not going to come."""
        error, since = self._raised.get(rank, ("", float("inf")))
        is_behind = self._failures[rank] > self._failures[waiting]
        if is_behind and self._clock.seconds() - since > RECOVERY_SECONDS:
            return f"rank {rank} {error}"
        if rank in self._finished:
            return f"rank {rank} has reached the end of its program. Give all ranks as many batches"
        return None

    def _missing(self) -> list[int]:
        return [rank for rank in self._ranks if rank not in self._posts]

    def _refuse(self, rank: int, cause: str) -> None:
        self._answer([rank], Reply.REFUSED, describe_wait(rank, self._posts[rank].about, cause))

    def _answer(self, ranks: Collection[int], reply: Reply, detail: object = None) -> None:
        for rank in ranks:
            self._posts.pop(rank, None)
        self._reply(ranks, reply, detail)


def _waiting_for(awaited: Report, absent: dict[int, Report]) -> list[int]:
    """Those of the absent ranks that will not come until the awaited one has gone on."""
    counts = awaited.collectives
    sure = {
        r for r, each in absent.items() if each.is_stalled or is_ahead(each.collectives, counts)
    }
    # While any rank is merely late, those that sit in a call may be waiting for that one.
    is_none_late = all(rank in sure or each.is_in_call for rank, each in absent.items())
    return list(absent if is_none_late else sure)


def _is_stuck(absent: Report, awaited: Report) -> bool:
    """An error cannot be taken back, so it needs two of the signs that a rank is blocked."""
    has_gone_on = is_ahead(absent.collectives, awaited.collectives)
    return has_gone_on + absent.is_in_call + absent.is_stalled >= 2


def _named(ranks: Iterable[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in ranks)
