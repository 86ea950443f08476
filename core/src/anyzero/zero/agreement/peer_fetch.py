"""Gathering without the other ranks' help: a thread of each lends its shard, through the host."""

import ctypes
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import cast

import torch

from anyzero.errors import CommunicationError
from anyzero.zero.agreement._torch_private import collectives_by_group
from anyzero.zero.agreement.subjects import Lendable, Subjects
from anyzero.zero.agreement.wire import Connection, Introduction

GREETING = "loans"


class Lender:
    def __init__(self, subjects: Subjects) -> None:
        self._subjects = subjects
        self.last_loan = 0.0

    def serve(self, borrower: Connection) -> None:
        while True:
            if (number := borrower.receive()) is None:
                borrower.send(collectives_by_group())
            else:
                self._lend(borrower, number)

    def _lend(self, borrower: Connection, number: int) -> None:
        try:
            shard = cast(Lendable, self._subjects[number]).shard_on_host()
        except Exception as error:
            borrower.send(str(error))
            return
        borrower.send(None)
        borrower.send_bytes(_memory_of(shard))
        self.last_loan = time.monotonic()


class Borrower:
    def __init__(self, rank: int, lenders: Sequence[Introduction], timeout: float) -> None:
        self._rank, self._lenders, self._timeout = rank, lenders, timeout
        self._connections: dict[int, Connection] = {}

    def borrow(self, number: int, about: str, parts: Mapping[int, torch.Tensor]) -> None:
        for lender, part in parts.items():
            try:
                problem = self._borrow_from(lender, number, part)
            except OSError as error:
                problem = f"It may have died or ended: {error}."
            if problem:
                raise CommunicationError(
                    f"Rank {self._rank} is in {about}, but rank {lender} did not lend its shard. "
                    f"{problem}"
                )

    def is_awaited_by(self, rank: int) -> bool:
        """Whether that rank has started a collective that this one has not."""
        with suppress(OSError), self._connection_to(rank) as connection:
            connection.send(None)
            theirs, ours = connection.receive(), collectives_by_group()
            return any(count > ours.get(group, count) for group, count in theirs.items())
        return False

    def hang_up(self) -> None:
        """Each connection costs the lender a thread, and both ends a descriptor."""
        while self._connections:
            self._connections.popitem()[1].close()

    def _borrow_from(self, lender: int, number: int, part: torch.Tensor) -> str | None:
        with self._connection_to(lender) as connection:
            connection.send(number)
            problem: str | None = connection.receive()
            if not problem:
                connection.receive_bytes(_memory_of(part))
        return problem

    @contextmanager
    def _connection_to(self, rank: int) -> Iterator[Connection]:
        connection = self._connections.pop(rank, None) or Connection.to(
            self._lenders[rank], GREETING, self._timeout
        )
        yield connection
        self._connections[rank] = connection  # not after an error, which leaves it in mid-message


def _memory_of(tensor: torch.Tensor) -> memoryview:
    # Not through numpy, which would stop the storage from ever being resized.
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")
