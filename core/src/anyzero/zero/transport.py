"""The choke point: every collective that ZeRO makes passes through here."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from anyzero.errors import CommunicationError
from anyzero.hal.accelerator import Accelerator
from anyzero.hal.collectives import Handle, SharedBuffer, Term
from anyzero.mesh.mesh import Mesh, RankGroup
from anyzero.mesh.shard_group import ShardGroup
from anyzero.zero.agreement.interface import Agreement, RequestKind, describe_mismatch


class Transport:
    """One engine's way of moving tensors between the ranks of a mesh. Making it is collective.

    All the ranks of a group must make each collective. So a collective is made either inside
    `together`, or once `agree` has granted it.
    """

    def __init__(self, accelerator: Accelerator, mesh: Mesh, agreement: Agreement) -> None:
        self.accelerator, self.mesh, self.agreement = accelerator, mesh, agreement
        self.coordinator = mesh.coordinator
        self.device = torch.device(accelerator.current_device_name())
        self._collectives = accelerator.create_collectives()
        self.overlaps = self._collectives.overlaps(mesh.everyone.process_group)
        """Whether a collective runs beside compute, so that starting it early saves time."""
        self.shards_written: Any = None
        """An event that compute reaches when the last `together` is done with the shards."""
        self._waiting = _WaitClock()
        self._gathers = CommStream(accelerator, self._in_collective)
        self._reductions = CommStream(accelerator, self._in_collective)
        self._history = 0
        self._has_shared_memory = False

    @property
    def waited_seconds(self) -> float:
        """How long the host has been in collectives, or waiting for other ranks."""
        return self._waiting.seconds

    def close(self) -> None:
        self._collectives.close()

    # ---- Keeping the ranks in step ---------------------------------------------------------------

    def agree(self, kind: RequestKind, about: str, *subject: Any, **options: Any) -> bool:
        """As `Agreement.request`."""
        try:
            with self._waiting:
                return self.agreement.request(kind, about, *subject, **options)
        finally:
            if self.agreement.broken_by:
                self.close()

    def meet(self, call: str) -> None:
        """Wait until every rank is in this call. Ranks in different ones all raise, naming both."""
        self.agree(RequestKind.CALL, call)
        if self.agreement.waits_for_ranks or self.mesh.size == 1:
            return
        # A rank that is in a collective instead never comes to the coordinator. A library that
        # checks its calls can tell at once, which is better than waiting for the timeout.
        self._barrier(call)
        calls = self.coordinator.exchange(call)
        for rank, other in enumerate(calls):
            if other != calls[0]:
                raise CommunicationError(describe_mismatch(calls[0], rank, other))

    @contextmanager
    def together(self, call: str, *, every_step: bool = False) -> Iterator[None]:
        """A call that every rank makes. Meanwhile none runs the model, so shards may be written.

        Ranks in lockstep do not compare the names of a call that comes `every_step`, to save time.
        """
        if every_step:
            self._line_up(call)
        else:
            self.meet(call)
        with self.agreement.reporting(call):
            yield
        self.shards_written = self.accelerator.current_stream().record_event()
        self._line_up(f"the end of {call}")

    def note_difference(self) -> None:
        """This rank has done what the others have not, so their fingerprints are to differ."""
        self._note("differ", str(self.mesh.rank))

    def take_fingerprint(self, more: object) -> int:
        """A digest of `more`, and of the collectives since the last one. It is exact in fp32."""
        self._note("check", str(more))
        fingerprint, self._history = self._history % (1 << 24), 0
        return fingerprint

    # ---- Collectives -----------------------------------------------------------------------------

    @torch.inference_mode(False)  # gloo's threads may not write to views made in inference mode
    def gather(
        self, subject: str, whole: torch.Tensor, own: torch.Tensor, among: RankGroup
    ) -> Handle:
        """Start filling `whole` with each rank's `own`, in the order of their ranks."""
        self._note("gather", subject)
        all_gather, group = self._collectives.all_gather, among.process_group
        return self._gathers.start(lambda: all_gather(as_bytes(whole), as_bytes(own), group))

    def reduce(
        self, subject: str, shard: torch.Tensor, whole: torch.Tensor, group: ShardGroup
    ) -> Handle:
        """Start summing a flat's `whole` gradient into `shard`, which at stage 0 is all of it."""
        self._note("reduce", subject)
        return self._reductions.start(lambda: self._start_reduction(shard, whole, group))

    def all_reduce(self, subject: str, tensor: torch.Tensor) -> None:
        """Sum a tensor over the whole job, in place."""
        self._note("reduce", subject)
        group = self.mesh.everyone.process_group
        self._reductions.start(lambda: self._collectives.all_reduce(tensor, group)).wait()

    def broadcast(self, tensor: torch.Tensor, among: RankGroup, source: int = 0) -> None:
        """Give the group the values of its rank `source`."""
        with self._in_collective():
            self._collectives.broadcast(as_bytes(tensor), source, among.process_group).wait()

    def send(self, tensor: torch.Tensor, among: RankGroup, destination: int) -> None:
        """To one rank of the group, which calls `receive`. Use both inside `together`."""
        with self._in_collective():
            self._collectives.send(as_bytes(tensor), destination, among.process_group).wait()

    def receive(self, tensor: torch.Tensor, among: RankGroup, source: int) -> None:
        with self._in_collective():
            self._collectives.receive(as_bytes(tensor), source, among.process_group).wait()

    # ---- Shared memory ---------------------------------------------------------------------------

    def allocate_shared(self, partition_bytes: int, among: RankGroup) -> SharedBuffer | None:
        """Memory with a partition for each rank of the group, if every such group can have it."""
        if among.size == 1:  # it would save little, and a forked child would share it
            return None
        with self._in_collective():
            memory = self._collectives.shared_memory(among.process_group)
            shared = memory.allocate(partition_bytes) if memory else None
        if among.size < self.mesh.size and not all(self.coordinator.exchange(shared is not None)):
            return None
        self._has_shared_memory |= shared is not None
        return shared

    def can_reduce_terms(self, group: ShardGroup) -> bool:
        """Whether `reduce_terms` can serve that group. The first time, it is collective."""
        if group.across or group.summed:
            return False
        return self._collectives.shared_memory(group.ranks.process_group) is not None

    def reduce_terms(
        self, subject: str, shard: torch.Tensor, terms: Sequence[Term], group: ShardGroup
    ) -> torch.Tensor:
        """As `SharedMemory.reduce_scatter`."""
        self._note("reduce", subject)
        with self._in_collective():
            memory = self._collectives.shared_memory(group.ranks.process_group)
            assert memory is not None
            return memory.reduce_scatter(shard, terms)

    # ---- Internals -------------------------------------------------------------------------------

    def _line_up(self, call: str) -> None:
        """Make sure that no other rank is still reading this one's shards."""
        self.agree(RequestKind.CALL, call)
        if self._has_shared_memory and not self.agreement.waits_for_ranks:
            self._barrier(call)

    def _barrier(self, call: str) -> None:
        self.all_reduce(call, torch.zeros(1, device=self.device))

    def _start_reduction(
        self, shard: torch.Tensor, whole: torch.Tensor, group: ShardGroup
    ) -> Handle:
        collectives = self._collectives
        if shard is whole:
            handle = collectives.all_reduce(whole, group.ranks.process_group)
        elif group.across is None:
            handle = collectives.reduce_scatter(shard, whole, group.ranks.process_group)
        else:
            partition = whole[group.partition_of(len(whole))]
            collectives.reduce_scatter(partition, whole, group.within.process_group).wait()
            handle = collectives.reduce_scatter(shard, partition, group.across.process_group)
        if group.summed is None:
            return handle
        handle.wait()
        return collectives.all_reduce(shard, group.summed.process_group)

    @contextmanager
    def _in_collective(self) -> Iterator[None]:
        try:
            with self._waiting:
                yield
        except CommunicationError:
            self.agreement.raise_if_broken("a collective")
            raise

    def _note(self, action: str, subject: str) -> None:
        self._history = zlib.crc32(f"{action} {subject}".encode(), self._history)


class CommStream:
    """A side stream for collectives, so that they overlap with compute.

    It makes the engine's only two stream waits: one as a call starts, and one as it is awaited.
    Buffers are allocated and freed on the compute stream, and never between those two waits, so
    the allocator needs no `record_stream`, which would make it hold on to memory.
    """

    def __init__(
        self, accelerator: Accelerator, around: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """Each start and each wait happens within `around()`."""
        self._accelerator, self._around = accelerator, around
        self._stream = accelerator.Stream()

    def start(self, call: Callable[[], Handle]) -> Handle:
        self.follow_compute()
        with self._around(), self._accelerator.stream(self._stream):
            return _StreamHandle(self, call())

    def finish(self, handle: Handle) -> None:
        with self._around(), self._accelerator.stream(self._stream):
            handle.wait()
        self.lead_compute()

    def follow_compute(self) -> None:
        """Compute wrote the call's input, and may still be reading the memory of its output."""
        self._stream.wait_event(self._accelerator.current_stream().record_event())

    def lead_compute(self) -> None:
        """Compute is about to read the call's output, or to reuse its buffers."""
        self._accelerator.current_stream().wait_event(self._stream.record_event())


@dataclass(frozen=True)
class _StreamHandle:
    """A collective that has been started on a side stream."""

    stream: CommStream
    handle: Handle

    def wait(self) -> None:
        self.stream.finish(self.handle)


class _WaitClock:
    """A running total of the time spent inside `with` blocks, which may nest."""

    def __init__(self) -> None:
        self.seconds = self._start = 0.0
        self._depth = 0

    def __enter__(self) -> None:
        if not self._depth:
            self._start = perf_counter()
        self._depth += 1

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.seconds += perf_counter() - self._start


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Copies go as bytes, so that they work for dtypes that the library does not know."""
    return tensor.view(-1).view(torch.uint8)


def summary(names: list[str]) -> str:
    """For the name of a call: short, yet different for different lists."""
    if len(names) <= 3:
        return ", ".join(names)
    return f"{names[0]} and {len(names) - 1} more, checksum {zlib.crc32(str(names).encode()):x}"
