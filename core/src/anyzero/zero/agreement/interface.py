"""The interface of an agreement, and the one for ranks that cannot differ."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from typing import Protocol

import torch


class RequestKind(IntEnum):
    """What a rank waits for. An earlier kind is served first."""

    GATHER = 0
    REDUCE = 1
    END_OF_BACKWARD = 2
    CALL = 3


class Subject(Protocol):
    """Something that has a collective of its own: a flat to gather, or a gradient to reduce."""

    def serve(self) -> None:
        """Take part in the collective that another rank asked for."""


class Lendable(Subject, Protocol):
    """A subject that a rank can also gather alone, by borrowing the others' partitions."""

    def partition_on_host(self) -> torch.Tensor:
        """This rank's partition. Another thread calls it."""


class Agreement(Protocol):
    """What decides when the ranks make each collective, so that all make the same ones."""

    waits_for_ranks: bool
    """Whether a request for a `CALL` returns only once every rank has made the same one."""
    broken_by: str | None
    """Why the ranks can agree on nothing more, if that is so."""

    def enrol(self, subject: Subject) -> int:
        """The number by which requests name it. Every rank enrols the same ones in one order."""

    def expect_borrowers(self) -> None:
        """Other ranks may want this one's partitions, even after its program has ended."""

    def request(
        self,
        kind: RequestKind,
        about: str,
        subject: int = -1,
        order: int = 0,
        may_go_alone: bool = False,
    ) -> bool:
        """Serve the others until all are ready for this. False if it must go on without them."""

    def borrow(self, subject: int, about: str, partitions: Mapping[int, torch.Tensor]) -> None:
        """Fill each tensor, which is in host memory, with the partition of its rank."""

    def raise_if_broken(self, about: str) -> None:
        """Raise if a rank is known to have failed. A library that fails seldom knows which did."""

    def begin_backward(self) -> None:
        """From here on, this rank may be waiting for others in a collective of the user's."""

    def reporting(self, where: str) -> AbstractContextManager[None]:
        """If the body raises, and this rank does not soon go on, ranks that wait for it raise."""


class Lockstep:
    """The agreement of ranks that all run the same modules in the same order.

    It grants every request at once, and sends nothing.
    """

    waits_for_ranks = False
    broken_by: str | None = None

    def enrol(self, subject: Subject) -> int:
        return -1

    def expect_borrowers(self) -> None: ...

    def request(
        self,
        kind: RequestKind,
        about: str,
        subject: int = -1,
        order: int = 0,
        may_go_alone: bool = False,
    ) -> bool:
        return True

    def borrow(self, subject: int, about: str, partitions: Mapping[int, torch.Tensor]) -> None:
        raise NotImplementedError("A rank in lockstep never goes alone.")

    def raise_if_broken(self, about: str) -> None: ...

    def begin_backward(self) -> None: ...

    def reporting(self, where: str) -> AbstractContextManager[None]:
        return nullcontext()


def describe_wait(rank: int, about: str, cause: str) -> str:
    return f"Rank {rank} is in {about}, but {cause.rstrip('.')}."


def describe_mismatch(rank_zeros_call: str, rank: int, call: str) -> str:
    cause = f"rank {rank} is in {call}. Every rank must make these calls, in the same order"
    return describe_wait(0, rank_zeros_call, cause)
