"""The things that ranks agree on, numbered alike on every rank."""

import itertools
import weakref
from typing import Protocol

import torch

from anyzero.errors import CommunicationError


class Subject(Protocol):
    def serve(self) -> None:
        """Take part in the collective that another rank asked for."""


class Lendable(Subject, Protocol):
    def shard_on_host(self) -> torch.Tensor:
        """This rank's shard, for a rank that gathers alone. Another thread calls it."""


class Subjects:
    """Every rank must add the same ones in the same order. They are held weakly."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._numbers = itertools.count()
        self._subjects = weakref.WeakValueDictionary[int, Subject]()

    def add(self, subject: Subject) -> int:
        self._subjects[number := next(self._numbers)] = subject
        return number

    def __getitem__(self, number: int) -> Subject:
        try:
            return self._subjects[number]
        except KeyError:
            raise CommunicationError(
                f"Rank {self._rank} has let go of a sharded model that another rank still runs. "
                "Keep the model on every rank until all are done with it."
            ) from None
