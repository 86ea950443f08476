"""The interface of an agreement, and the one for ranks that cannot differ."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from typing import NamedTuple, Protocol

import torch

from anyzero.hal.collectives import Group

_LONGEST_ERROR = 2000


class RequestKind(IntEnum):
    """What a rank waits for. An earlier kind is served first, and the last two are meetings."""

    GATHER = 0
    REDUCE = 1
    END_OF_BACKWARD = 2
    CALL = 3


class Request(NamedTuple):
    """What a rank wants the others to do with it."""

    kind: RequestKind
    about: str
    subject: int = -1
    order: int = 0
    """Lower for a rank that is further behind, so that serving it lets it catch up."""
    may_go_alone: bool = False
    gives_up: bool = False
    """Whether a meeting is to fail once the absent ranks are seen waiting elsewhere."""


class Subject(Protocol):
    """Something that has a collective of its own: a flat to gather, or a gradient to reduce."""

    def serve(self) -> None:
        """Take part in the collective that another rank asked for."""

    def serve_aside(self) -> None:
        """The same from any thread, in buffers of its own, and without waiting for compute."""

    def take_in(self) -> None:
        """Take what `serve_aside` has received. The program's own thread calls it."""

    def make_up(self) -> None:
        """The same, and then ask for any collective that is needed to put that in its place."""


class Lendable(Subject, Protocol):
    """A subject that a rank can also gather alone, by borrowing the others' partitions."""

    def partition_on_host(self) -> torch.Tensor:
        """This rank's partition. Another thread calls it."""


class Agreement(Protocol):
    """What decides when the ranks make each collective, so that all make the same ones."""

    waits_for_ranks: bool
    """Whether `meet` returns only once every rank has come to the same meeting."""
    broken_by: str | None
    """Why the ranks can agree on nothing more, if that is so."""
    private_group: Group
    """A process group of the job's ranks on which the script makes no calls, if there is one."""

    @property
    def is_alone(self) -> bool:
        """Whether the last request went alone, and the other ranks are probably still blocked."""

    def enrol(self, subject: Subject) -> int:
        """The number by which requests name it. Every rank enrols the same ones in one order."""

    def expect_borrowers(self) -> None:
        """Other ranks may want this one's partitions, even after its program has ended."""

    def ask(self, request: Request, start: Callable[[], None]) -> bool:
        """Call `start` once every rank is bound to join it. False if it must do without them."""

    def meet(self, request: Request) -> None:
        """Serve the other ranks until all have come here."""

    def borrow(self, subject: int, about: str, partitions: Mapping[int, torch.Tensor]) -> None:
        """Fill each tensor, which is in host memory, with the partition of its rank."""

    def raise_if_broken(self, about: str) -> None:
        """Raise if a rank is known to have failed. A library that fails seldom knows which did."""

    def note_wait(self, change: int) -> None:
        """1 as a wait for this agreement or its collectives begins, and -1 as it ends."""

    def end_forward(self) -> None:
        """The script may do anything next, so a schedule should not reach beyond this point."""

    def begin_backward(self) -> None:
        """From here on, this rank may be waiting for others in a collective of the user's."""

    def reporting(self, where: str) -> AbstractContextManager[None]:
        """If the body raises, and this rank does not soon go on, ranks that wait for it raise."""

    def catch_up(self) -> None:
        """After an error, join what other ranks had started, so that all discard the same."""

    def keep_promise(self, subject: int, about: str) -> None:
        """Serve a granted collective whose `start` raised too soon, since the others are in it."""

    def leaving_on_error(self, about: str) -> AbstractContextManager[None]:
        """If the body raises, the ranks are out of step for good, and all their calls raise."""


class Lockstep:
    """The agreement of ranks that all run the same modules in the same order.

    It grants every request at once, and sends nothing.
    """

    waits_for_ranks = is_alone = False
    broken_by: str | None = None
    private_group: Group = None

    def enrol(self, subject: Subject) -> int:
        return -1

    def expect_borrowers(self) -> None: ...

    def ask(self, request: Request, start: Callable[[], None]) -> bool:
        start()
        return True

    def meet(self, request: Request) -> None: ...

    def borrow(self, subject: int, about: str, partitions: Mapping[int, torch.Tensor]) -> None:
        raise NotImplementedError("A rank in lockstep never goes alone.")

    def raise_if_broken(self, about: str) -> None: ...

    def note_wait(self, change: int) -> None: ...

    def end_forward(self) -> None: ...

    def begin_backward(self) -> None: ...

    def reporting(self, where: str) -> AbstractContextManager[None]:
        return nullcontext()

    def catch_up(self) -> None: ...

    def keep_promise(self, subject: int, about: str) -> None: ...

    def leaving_on_error(self, about: str) -> AbstractContextManager[None]:
        return nullcontext()


def describe_wait(rank: int, about: str, cause: str) -> str:
    return f"Rank {rank} is in {about}, but {cause.rstrip('.')}."


def describe_mismatch(rank_zeros_call: str, rank: int, call: str) -> str:
    cause = f"rank {rank} is in {call}. Every rank must make these calls, in the same order"
    return describe_wait(0, rank_zeros_call, cause)


def describe_error(error: BaseException, where: str) -> str:
    return f"raised {type(error).__name__} in {where}: {error}"[:_LONGEST_ERROR]
