"""The rules by which the ranks' requests become one order of collectives. Rank 0 keeps the board.

A rank posts one request and waits. Once all have posted, all carry out the most urgent one. Time
enters only when a rank is missing, so equal runs reduce in the same order, and give the same bits.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import NamedTuple

from anyzero.mesh.stopwatch import Stopwatch
from anyzero.zero.agreement.interface import RequestKind, describe_mismatch, describe_wait


class Post(NamedTuple):
    """One rank's request, as it stands on the board."""

    kind: int
    order: int
    """Lower for a rank that is further behind, so that serving it lets it catch up."""
    subject: int
    about: str
    may_go_alone: bool
    collectives: int
    """How many the rank has started on the process group, the user's own included."""


class Reply(IntEnum):
    """What the board answers a request with."""

    GRANTED = 0
    SERVE = 1
    GO_ALONE = 2
    REFUSED = 3
    BROKEN = 4
    SUSPECT = 5
    """The rank that it names may be waiting for this one, or only be slow."""


PATIENCE_SECONDS = 0.25
"""How long missing ranks are waited for, before they may be waiting for us elsewhere."""
RECOVERY_SECONDS = 5.0
"""How long a rank that raised has, to catch the error and go on."""


class Board:
    """The ranks' open requests, and what is known of the ranks that have made none.

    Its public methods are the messages that a rank can send.
    """

    def __init__(self, ranks: int, reply: Callable[[int, Reply, object], None]) -> None:
        self._ranks, self._reply = range(ranks), reply
        self._clock = Stopwatch()
        self._posts: dict[int, Post] = {}
        self._heard = [time.monotonic()] * ranks
        self._silence = [0.0] * ranks
        """For each rank, how long it has kept another waiting since it was last heard."""
        self._collectives_at_meeting = [0] * ranks
        self._in_backward: set[int] = set()
        self._raised: dict[int, tuple[str, float]] = {}
        self._failures = Counter[int]()
        """Since the last meeting. A rank that has failed as often as another is not waiting."""
        self._finished: set[int] = set()
        self._is_broken = False

    def post(self, rank: int, *fields: object) -> None:
        self.resume(rank)
        self._posts[rank] = post = Post(*fields)  # type: ignore[arg-type]
        if post.kind >= RequestKind.END_OF_BACKWARD:
            self._in_backward.discard(rank)
        if len(self._posts) == len(self._ranks):
            self._decide()
        else:
            self._release_those_waiting_in_vain()

    def wait(self, rank: int, seconds: float, timeout: float) -> None:
        """Sent now and then by a rank that has had no reply."""
        if rank not in self._posts:
            return
        missing = self._missing()
        for other in missing:
            silence = min(seconds, time.monotonic() - self._heard[other])
            self._silence[other] = max(self._silence[other], silence)
        self._release_those_waiting_in_vain()
        if rank in self._posts and seconds > timeout:
            self._refuse(
                rank,
                f"{_named(missing)} did not join it within {timeout:g} s. Every rank must call "
                "backward and step. If they are only slow, give init_distributed a longer timeout",
            )

    def withdraw(self, rank: int) -> None:
        if rank in self._posts:
            self._answer([rank], Reply.GO_ALONE)

    def begin_backward(self, rank: int) -> None:
        self.resume(rank)
        self._in_backward.add(rank)

    def fail(self, rank: int, error: str) -> None:
        self._raised[rank] = error, self._clock.seconds()
        self._in_backward.discard(rank)
        self._failures[rank] += 1

    def resume(self, rank: int) -> None:
        self._heard[rank], self._silence[rank] = time.monotonic(), 0.0
        self._raised.pop(rank, None)

    def finish(self, rank: int) -> None:
        """The rank's program has ended, but it still lends its shards."""
        self._finished.add(rank)
        self._silence[rank] = float("inf")
        if len(self._finished) == len(self._ranks):
            self._answer(self._ranks, Reply.GRANTED)
        self._release_those_waiting_in_vain()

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

    def _decide(self) -> None:
        posts = self._posts
        started = {p.collectives - self._collectives_at_meeting[r] for r, p in posts.items()}
        impatient = [rank for rank, post in posts.items() if post.may_go_alone]
        if impatient and len(started) > 1:
            # A user's collective is under way on some ranks only. Ours would pair up with it.
            return self._answer(impatient, Reply.GO_ALONE)
        first = min(posts.values())
        if first.kind >= RequestKind.END_OF_BACKWARD:
            return self._meet(first)
        for rank in reversed(self._ranks):
            is_own = posts[rank].subject == first.subject
            self._answer([rank], Reply.GRANTED if is_own else Reply.SERVE, first.subject)
        return None

    def _meet(self, first: Post) -> None:
        posts = self._posts
        self._collectives_at_meeting = [posts[rank].collectives for rank in self._ranks]
        self._failures.clear()
        others = [rank for rank in self._ranks if posts[rank].about != posts[0].about]
        if first.kind == RequestKind.CALL and others:
            mismatch = describe_mismatch(posts[0].about, others[0], posts[others[0]].about)
            self._answer(self._ranks, Reply.REFUSED, mismatch)
        else:  # a rank that is already in its next call goes on waiting there
            self._answer([r for r in self._ranks if posts[r].kind == first.kind], Reply.GRANTED)

    def _release_those_waiting_in_vain(self) -> None:
        if not (self._raised or any(self._silence)):
            return
        missing = self._missing()
        are_silent = all(self._silence[rank] >= PATIENCE_SECONDS for rank in missing)
        # Only a rank that is in backward can be waiting for one that has a gradient to reduce.
        are_suspect = are_silent and self._in_backward.issuperset(missing)
        for rank, post in list(self._posts.items()):
            if post.kind == RequestKind.GATHER:
                if are_silent:
                    self._answer([rank], Reply.GO_ALONE)
            elif post.may_go_alone and are_suspect:
                self._answer([rank], Reply.SUSPECT, missing[0])
                self._heard[missing[0]], self._silence[missing[0]] = time.monotonic(), 0.0
            elif obstacles := [why for other in missing if (why := self._why_not(other, rank))]:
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

    def _answer(self, ranks: Iterable[int], reply: Reply, detail: object = None) -> None:
        for rank in sorted(ranks, reverse=True):  # rank 0 last, since it may then exit
            self._posts.pop(rank, None)
            self._reply(rank, reply, detail)


def _named(ranks: Iterable[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in ranks)
