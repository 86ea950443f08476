"""What ranks can do without sending anything, if they all address the same memory."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch

from anyzero.hal.collectives.traffic import comms_logger
from anyzero.hal.ops.checks import FLOATS, check_tensor


class Term(NamedTuple):
    """A range of a vector: from `start` on, it is `factor` times `values`."""

    start: int
    values: torch.Tensor
    factor: float = 1.0


class SharedBuffer(ABC):
    """Bytes of which each rank owns an equal part. The memory lasts while any tensor views it."""

    part: torch.Tensor
    """This rank's. Write it only while no other rank reads."""

    @abstractmethod
    def whole(self) -> torch.Tensor:
        """All the parts, in a new storage object. Writing to it changes only this rank's view."""

    @abstractmethod
    def has_private_writes(self) -> bool:
        """Whether this rank has written to `whole`, which may then miss changes of the parts."""

    @abstractmethod
    def drop_private_writes(self) -> None: ...


class SharedMemory(ABC):
    """Every rank of the group makes each call, and it has finished when it returns."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks

    @abstractmethod
    def allocate(self, part_bytes: int) -> SharedBuffer | None:
        """`None` on every rank, if any cannot have it."""

    def reduce_scatter(self, shard: torch.Tensor, terms: Sequence[Term]) -> torch.Tensor:
        """Sum the ranks' vectors, each of which is its `terms`, in order, with zeros between.

        `shard` gets this rank's part, and may be a term's memory for that same range. The result is
        what `NormOp` would add to its totals for the shard.
        """
        check_tensor("shard", shard, device=shard.device, dtypes=FLOATS)
        end, device, dtypes = 0, shard.device, [shard.dtype]
        for start, values, _ in terms:
            check_tensor("a term", values, device=device, dtypes=dtypes)
            if start < end or (end := start + values.numel()) > shard.numel() * self.ranks:
                raise ValueError(f"The term at {start} is out of order, or ends past the vector.")
        stop_clock = comms_logger.begin("reduce_scatter_tensor", shard.nbytes * self.ranks)
        totals = self.reduce_terms(shard, terms)
        if stop_clock:
            stop_clock()
        return totals

    @abstractmethod
    def reduce_terms(self, shard: torch.Tensor, terms: Sequence[Term]) -> torch.Tensor:
        """`reduce_scatter`, with checked arguments."""
