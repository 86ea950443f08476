"""Gathering alone: a rank borrows each partition from a thread of its owner, through the host."""

import ctypes
import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import cast

import torch

from anyzero.errors import CommunicationError
from anyzero.hal.collectives import collective_timeout
from anyzero.mesh.activity import is_ahead, users_collectives
from anyzero.zero.agreement.interface import Lendable, Subject
from anyzero.zero.agreement.wire import Connection, Introduction

GREETING = "shards"
_QUESTION_SECONDS = 10.0


class Subjects:
    """The things that ranks agree on, numbered alike on every rank. They are held weakly."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._numbers = itertools.count()
        self._subjects = weakref.WeakValueDictionary[int, Subject]()

    def add(self, subject: Subject) -> int:
        self._subjects[number := next(self._numbers)] = subject
        return number

    def get(self, number: int) -> Subject | None:
        return self._subjects.get(number)

    def __getitem__(self, number: int) -> Subject:
        try:
            return self._subjects[number]
        except KeyError:
            raise CommunicationError(
                f"Rank {self._rank} has let go of a sharded model that another rank still runs. "
                "Keep the model on every rank until all are done with it."
            ) from None


class PartitionServer:
    """What lends this rank's partitions to others, in the background."""

    def __init__(self, subjects: Subjects) -> None:
        self._subjects = subjects
        self.loans = 0

    def serve(self, borrower: Connection) -> None:
        """Answer one rank until it hangs up. `None` asks how many collectives this one has made."""
        while True:
            if (number := borrower.receive()) is None:
                borrower.send(users_collectives())
            else:
                self._lend(borrower, number)

    def _lend(self, borrower: Connection, number: int) -> None:
        try:
            partition = cast(Lendable, self._subjects[number]).partition_on_host()
        except Exception as error:
            borrower.send(str(error))
            return
        borrower.send(None)
        borrower.send_bytes(_memory_of(partition))
        self.loans += 1


class PartitionClient:
    """What borrows partitions from the other ranks' servers, and keeps the connections open."""

    def __init__(self, rank: int, lenders: Sequence[Introduction]) -> None:
        self._rank, self._lenders = rank, lenders
        self._connections: dict[int, Connection] = {}

    def borrow(self, number: int, about: str, parts: Mapping[int, torch.Tensor]) -> None:
        for lender, part in parts.items():
            try:
                problem = self._borrow_from(lender, number, part)
            except OSError as error:
                problem = f"It may have died, ended or frozen: {error}."
            if problem:
                raise CommunicationError(
                    f"Rank {self._rank} is in {about}, but rank {lender} did not lend its shard. "
                    f"{problem}"
                )

    def is_awaited_by(self, rank: int) -> bool:
        """Whether that rank has started a collective that this one has not."""
        with suppress(OSError), self._connection_to(rank, _QUESTION_SECONDS) as connection:
            connection.send(None)
            return is_ahead(connection.receive(), users_collectives())
        return False

    def hang_up(self) -> None:
        """Each connection costs the lender a thread, and both ends a descriptor."""
        while self._connections:
            self._connections.popitem()[1].close()

    def _borrow_from(self, lender: int, number: int, part: torch.Tensor) -> str | None:
        with self._connection_to(lender, collective_timeout().total_seconds()) as connection:
            connection.send(number)
            problem: str | None = connection.receive()
            if not problem:
                connection.receive_bytes(_memory_of(part))
        return problem

    @contextmanager
    def _connection_to(self, rank: int, timeout: float) -> Iterator[Connection]:
        connection = self._connections.pop(rank, None) or Connection.to(
            self._lenders[rank], GREETING, timeout
        )
        connection.set_timeout(timeout)
        yield connection
        self._connections[rank] = connection  # not after an error, which leaves it in mid-message


def _memory_of(tensor: torch.Tensor) -> memoryview:
    # Not through numpy, which would stop the storage from ever being resized.
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")
