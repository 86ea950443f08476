"""The interface of an agreement, and the one for ranks that cannot differ."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from anyzero.zero.agreement.board import Kind
from anyzero.zero.agreement.subjects import Subject


class Lockstep:
    """It grants every request at once. That suits a lone rank, and `ranks_may_diverge: false`."""

    has_shards = False
    """Whether other ranks may want to borrow from this one."""
    broken_by: str | None = None

    def enrol(self, subject: Subject) -> int:
        """The number by which requests name it. Every rank enrols the same ones in one order."""
        return -1

    def request(
        self, kind: Kind, about: str, subject: int = -1, order: int = 0, may_go_alone: bool = False
    ) -> bool:
        """Serve the others until all are ready for this. False if it must go on without them."""
        return True

    def borrow(self, subject: int, about: str, parts: Mapping[int, torch.Tensor]) -> None:
        """Fill each of `parts`, which are in host memory, with the shard of its rank."""
        raise NotImplementedError("A rank in lockstep never goes alone.")

    def raise_if_broken(self, about: str) -> None:
        """After a library has failed, which seldom knows whose fault that is."""

    def begin_backward(self) -> None:
        """From here on, this rank may be waiting for others in a collective of the user's."""

    @contextmanager
    def reporting(self, where: str) -> Iterator[None]:
        """If the body raises, and this rank does not soon go on, ranks that wait for it raise."""
        yield
