"""The collectives interface: the calls that the engine makes, and the one that a backend answers.

`SharedMemory`, at the end, is an optional shortcut for ranks that all address the same memory.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from enum import Enum
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

import torch
import torch.distributed as dist

from anyzero.hal.collectives.traffic import comms_logger, unlogged
from anyzero.hal.ops.checks import FLOATS, check_tensor

Group: TypeAlias = "dist.ProcessGroup | None"

_timeout = timedelta(minutes=30)


def collective_timeout() -> timedelta:
    """How long a collective waits for a peer that is alive."""
    return _timeout


def set_collective_timeout(timeout: timedelta) -> None:
    global _timeout
    _timeout = timeout


class Kind(Enum):
    """The kinds of collective call."""

    ALL_GATHER = "all-gather"
    REDUCE_SCATTER = "reduce-scatter"
    ALL_REDUCE = "all-reduce"
    BROADCAST = "broadcast"
    ALL_TO_ALL = "all-to-all"
    BARRIER = "barrier"
    SEND = "send"
    RECEIVE = "receive"


# A kind is logged under the name of the `anyzero.comm` call that does the same.
_LOG_NAMES = {
    Kind.ALL_GATHER: "all_gather_into_tensor",
    Kind.REDUCE_SCATTER: "reduce_scatter_tensor",
    Kind.ALL_TO_ALL: "all_to_all_single",
    Kind.RECEIVE: "recv",
}


class Reduction(Enum):
    """The reductions that every vendor has. Averaging is left to the caller."""

    SUM = "sum"
    MAX = "max"
    MIN = "min"


class Handle(Protocol):
    """A call that has started."""

    def wait(self) -> object:
        """Order the current stream after the call. Until then its tensors must be left alone."""


class _Done:
    """A handle with nothing to wait for."""

    def wait(self) -> None: ...


DONE: Handle = _Done()
"""The handle of a call that finished before it returned."""


@dataclass
class Handles:
    """The handle of several calls."""

    handles: Sequence[Handle]

    def wait(self) -> None:
        for handle in self.handles:
            handle.wait()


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

    Every call is checked and then passes through `start`, which is all that a backend needs to
    override. `start_uneven` and `start_batch` are shortcuts, whose defaults call `start`.
    """

    def __init_subclass__(cls, **options: object) -> None:
        """An inherited shortcut would go round a `start` or `launch` that a subclass has mended."""
        super().__init_subclass__(**options)
        for name in ("start_uneven", "start_batch"):
            nearest = next(c for c in cls.__mro__ if vars(c).keys() & {name, "start", "launch"})
            if name not in vars(nearest):
                setattr(cls, name, getattr(Collectives, name))

    @abstractmethod
    def start(self, call: Call) -> Handle:
        """Start a call whose arguments have been checked."""

    def start_uneven(
        self, call: Call, output_sizes: Sequence[int], input_sizes: Sequence[int]
    ) -> Handle:
        """Start an all-to-all of flat tensors, whose parts have those numbers of elements."""
        sends = zip(call.input.split(list(input_sizes)), itertools.count())
        receives = zip(call.output.split(list(output_sizes)), itertools.count())
        return self._start_messages(_messages(sends, receives, call.group), call.group)

    def start_batch(self, calls: Sequence[Call]) -> Handle:
        """Start sends and receives with other ranks of one group. None is empty.

        They come in an order that cannot deadlock, even if each holds up the ones after it.
        """
        return Handles([self.start(call) for call in calls])

    def overlaps(self, group: Group = None) -> bool:
        """Whether calls make progress while the caller computes, so that starting early pays."""
        return True

    def shared_memory(self, group: Group = None) -> SharedMemory | None:
        """The memory that all of the group's devices address, if any. Every rank must ask."""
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

    def all_to_all_uneven(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_sizes: Sequence[int],
        input_sizes: Sequence[int],
        group: Group = None,
    ) -> Handle:
        """Send rank i the next `input_sizes[i]` rows, and receive `output_sizes[i]` rows from it.

        No send or receive may be in flight in the group, since the call may be made of them.
        """
        _check_call(Call(Kind.ALL_TO_ALL, group, output, input))
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        received = _elements_of_parts("output", output, output_sizes, ranks)
        sent = _elements_of_parts("input", input, input_sizes, ranks)
        if received[rank] != sent[rank]:
            raise ValueError(
                f"This rank sends itself {sent[rank]} elements, and expects {received[rank]}."
            )
        call = Call(Kind.ALL_TO_ALL, group, output.detach().view(-1), input.detach().view(-1))
        start = partial(self.start_uneven, call, received, sent)
        return _start_logged(_LOG_NAMES[call.kind], max(input.nbytes, output.nbytes), start)

    def barrier(self, group: Group = None) -> Handle:
        return self._submit(Call(Kind.BARRIER, group))

    def send(self, tensor: torch.Tensor, destination: int, group: Group = None) -> Handle:
        return self._submit(Call(Kind.SEND, group, tensor, tensor, peer=destination))

    def receive(self, tensor: torch.Tensor, source: int, group: Group = None) -> Handle:
        return self._submit(Call(Kind.RECEIVE, group, tensor, tensor, peer=source))

    def send_and_receive(
        self,
        sends: Sequence[tuple[torch.Tensor, int]],
        receives: Sequence[tuple[torch.Tensor, int]],
        group: Group = None,
    ) -> Handle:
        """Start a batch of messages, each a tensor and the group's rank at its other end.

        Messages from one rank to another pair in order, and only with those of a batch. As with
        NCCL, a batch may hold up the later ones until its peers have started theirs, so two ranks
        that send to each other at once must each put both messages in one batch. The group's
        first call must be made by all of its ranks.
        """
        calls = _messages(sends, receives, group)
        for call in calls:
            _check_call(call)
        start = partial(self._start_messages, calls, group)
        return _start_logged("batch_isend_irecv", sum(call.input.nbytes for call in calls), start)

    def _start_messages(self, calls: Sequence[Call], group: Group) -> Handle:
        rank = dist.get_rank(group)

        def turn(call: Call) -> tuple[int, bool]:
            """All ranks take the pairs in one order, and the lower rank of a pair sends first."""
            return call.peer, (call.kind is Kind.SEND) == (call.peer < rank)

        _deliver_to_self([call for call in calls if call.peer == rank])
        others = sorted((call for call in calls if call.peer != rank), key=turn)
        return self.start_batch(others) if others else DONE

    def _submit(self, call: Call) -> Handle:
        _check_call(call)
        if not comms_logger.enabled:
            return self.start(call)
        name = _LOG_NAMES.get(call.kind, call.kind.name.lower())
        nbytes = max(call.input.nbytes, call.output.nbytes)
        return _start_logged(name, nbytes, partial(self.start, call))


def _messages(
    sends: Iterable[tuple[torch.Tensor, int]],
    receives: Iterable[tuple[torch.Tensor, int]],
    group: Group,
) -> list[Call]:
    """Both ends leave out an empty message, which not every library takes."""
    detached = (
        (kind, tensor.detach(), peer)
        for kind, messages in ((Kind.SEND, sends), (Kind.RECEIVE, receives))
        for tensor, peer in messages
        if tensor.numel()
    )
    return [Call(kind, group, tensor, tensor, peer=peer) for kind, tensor, peer in detached]


def _deliver_to_self(calls: Sequence[Call]) -> None:
    sent = [call.input.view(-1) for call in calls if call.kind is Kind.SEND]
    received = [call.output.view(-1) for call in calls if call.kind is Kind.RECEIVE]
    if [(len(each), each.dtype) for each in sent] != [(len(each), each.dtype) for each in received]:
        raise ValueError("What a rank sends to itself, it must receive in the same batch.")
    for source, destination in zip(sent, received, strict=True):
        destination.copy_(source)


def _start_logged(name: str, nbytes: int, start: Callable[[], Handle]) -> Handle:
    if not comms_logger.enabled:
        return start()
    stop_clock = comms_logger.begin(name, nbytes)
    with unlogged():
        handle = start()
    if stop_clock is None:
        return handle
    if handle is DONE:
        stop_clock()
        return handle
    return _Timed(handle, stop_clock)


@dataclass
class _Timed:
    """A handle that stops the logger's clock when it is first waited for."""

    handle: Handle
    stop_clock: Callable[[], None] | None

    def wait(self) -> None:
        self.handle.wait()
        stop_clock, self.stop_clock = self.stop_clock, None
        if stop_clock:
            stop_clock()


def _check_call(call: Call) -> None:
    if not 0 <= call.peer < dist.get_world_size(call.group):
        raise ValueError(f"The group has no rank {call.peer}, or this rank is not in it.")
    device, dtypes = call.input.device, [call.input.dtype]
    check_tensor("input", call.input, device=device, dtypes=dtypes)
    if call.output is not call.input:
        check_tensor("output", call.output, device=device, dtypes=dtypes)


def _elements_of_parts(
    name: str, tensor: torch.Tensor, rows: Sequence[int], ranks: int
) -> list[int]:
    if len(rows) != ranks or min(rows) < 0 or (sum(rows),) != tensor.shape[:1]:
        raise ValueError(
            f"{name}_sizes must divide the rows of {name} among {ranks} ranks. They are "
            f"{list(rows)}, and its shape is {list(tensor.shape)}."
        )
    row = tensor.shape[1:].numel()
    return [int(count) * row for count in rows]


def _check_split(whole: torch.Tensor, part: torch.Tensor, parts: int) -> None:
    if whole.numel() != parts * part.numel():
        raise ValueError(f"Expected {parts} x {part.numel()} elements, and got {whole.numel()}.")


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
    """Memory that all ranks of a group address, so that they need not send anything.

    Every rank of the group makes each call, and it has finished when it returns.
    """

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks

    @abstractmethod
    def allocate(self, part_bytes: int) -> SharedBuffer | None:
        """A new buffer, or `None` on every rank if any rank cannot have it."""

    def reduce_scatter(self, shard: torch.Tensor, terms: Sequence[Term]) -> torch.Tensor:
        """Sum the ranks' vectors, each of which is its `terms`, in order, with zeros between.

        `shard` gets this rank's part, and may be a term's memory for that same range. The result is
        what `NormOp` would add to its totals for the shard.
        """
        check_tensor("shard", shard, device=shard.device, dtypes=FLOATS)
        end, device, dtypes = 0, shard.device, [shard.dtype]
        for start, values, _ in terms:
            check_tensor("a term", values, device=device, dtypes=dtypes)
            stop = start + values.numel()
            if start < end or stop > shard.numel() * self.ranks:
                raise ValueError(f"The term at {start} is out of order, or ends past the vector.")
            end = stop
        stop_clock = comms_logger.begin("reduce_scatter_tensor", shard.nbytes * self.ranks)
        totals = self.reduce_terms(shard, terms)
        if stop_clock:
            stop_clock()
        return totals

    @abstractmethod
    def reduce_terms(self, shard: torch.Tensor, terms: Sequence[Term]) -> torch.Tensor:
        """`reduce_scatter`, with checked arguments."""
