"""The collectives interface."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum
from typing import Protocol, TypeAlias

import torch
import torch.distributed as dist

from anyzero.hal.collectives.shared_memory import SharedMemory
from anyzero.hal.collectives.traffic import logged
from anyzero.hal.ops.checks import check_tensor

Group: TypeAlias = "dist.ProcessGroup | None"


class Kind(Enum):
    ALL_GATHER = "all-gather"
    REDUCE_SCATTER = "reduce-scatter"
    ALL_REDUCE = "all-reduce"
    BROADCAST = "broadcast"
    ALL_TO_ALL = "all-to-all"
    BARRIER = "barrier"
    SEND = "send"
    RECEIVE = "receive"


class Reduction(Enum):
    """The reductions that every vendor has. Averaging is left to the caller."""

    SUM = "sum"
    MAX = "max"
    MIN = "min"


class Handle(Protocol):
    def wait(self) -> object:
        """Order the current stream after the call. Until then its tensors must be left alone."""


class _Done:
    def wait(self) -> None: ...


DONE: Handle = _Done()
"""The handle of a call that finished before it returned."""

_NO_TENSOR = torch.empty(0, device="cpu")


@dataclass(frozen=True)
class Call:
    """One collective call. Where it works in place, `output` is `input`."""

    kind: Kind
    group: Group
    output: torch.Tensor = _NO_TENSOR
    input: torch.Tensor = _NO_TENSOR
    reduction: Reduction = Reduction.SUM
    peer: int = 0
    """The source or destination, as a rank within the group."""


class Collectives(ABC):
    """Collectives over contiguous tensors. A group of `None` means all ranks.

    Every call is checked and then passes through `start`, which is all that a backend overrides.
    """

    @abstractmethod
    def start(self, call: Call) -> Handle: ...

    def overlaps(self, group: Group = None) -> bool:
        """Whether calls make progress while the caller computes, so that starting early pays."""
        return True

    def shared_memory(self, group: Group = None) -> SharedMemory | None:
        """If all of the group's devices address the same memory. It may be collective."""
        return None

    def close(self) -> None:  # noqa: B027 - most implementations hold nothing
        """Let go of buffers and connections. A later call, made by all ranks, opens them again."""

    def all_gather(self, whole: torch.Tensor, shard: torch.Tensor, group: Group = None) -> Handle:
        """`shard` may be this rank's slice of `whole`."""
        _check_split(whole, shard, dist.get_world_size(group))
        return self._submit(Call(Kind.ALL_GATHER, group, whole, shard))

    def reduce_scatter(
        self,
        shard: torch.Tensor,
        whole: torch.Tensor,
        group: Group = None,
        reduction: Reduction = Reduction.SUM,
    ) -> Handle:
        """`shard` may be this rank's slice of `whole`."""
        _check_split(whole, shard, dist.get_world_size(group))
        return self._submit(Call(Kind.REDUCE_SCATTER, group, shard, whole, reduction))

    def all_reduce(
        self, tensor: torch.Tensor, group: Group = None, reduction: Reduction = Reduction.SUM
    ) -> Handle:
        return self._submit(Call(Kind.ALL_REDUCE, group, tensor, tensor, reduction))

    def broadcast(self, tensor: torch.Tensor, source: int, group: Group = None) -> Handle:
        return self._submit(Call(Kind.BROADCAST, group, tensor, tensor, peer=source))

    def all_to_all(self, output: torch.Tensor, input: torch.Tensor, group: Group = None) -> Handle:
        """Rank i's j-th equal part of `input` becomes rank j's i-th part of `output`."""
        _check_split(output, input, 1)
        if input.numel() % dist.get_world_size(group):
            raise ValueError(f"{input.numel()} elements do not split evenly among the ranks.")
        return self._submit(Call(Kind.ALL_TO_ALL, group, output, input))

    def barrier(self, group: Group = None) -> Handle:
        return self._submit(Call(Kind.BARRIER, group))

    def send(self, tensor: torch.Tensor, destination: int, group: Group = None) -> Handle:
        return self._submit(Call(Kind.SEND, group, tensor, tensor, peer=destination))

    def receive(self, tensor: torch.Tensor, source: int, group: Group = None) -> Handle:
        return self._submit(Call(Kind.RECEIVE, group, tensor, tensor, peer=source))

    def _submit(self, call: Call) -> Handle:
        if not 0 <= call.peer < dist.get_world_size(call.group):
            raise ValueError(f"The group has no rank {call.peer}, or this rank is not in it.")
        device, dtypes = call.input.device, [call.input.dtype]
        check_tensor("input", call.input, device=device, dtypes=dtypes)
        if call.output is not call.input:
            check_tensor("output", call.output, device=device, dtypes=dtypes)
        return logged(call, self.start)


def _check_split(whole: torch.Tensor, part: torch.Tensor, parts: int) -> None:
    if whole.numel() != parts * part.numel():
        raise ValueError(f"Expected {parts} x {part.numel()} elements, and got {whole.numel()}.")
