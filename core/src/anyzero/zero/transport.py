"""The choke point: every collective that ZeRO makes passes through here."""

import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from anyzero.errors import CommunicationError
from anyzero.hal.accelerator import Accelerator
from anyzero.hal.collectives import DONE, Group, Handle, SharedBuffer, Term
from anyzero.hal.ops import CodecOp
from anyzero.mesh.mesh import Mesh, RankGroup
from anyzero.mesh.shard_group import ShardGroup
from anyzero.zero.agreement.interface import Agreement, Request, RequestKind, describe_mismatch
from anyzero.zero.fingerprints import Fingerprints
from anyzero.zero.links import Links
from anyzero.zero.records import codec_of
from anyzero.zero.streams import CommStream, WaitClock, side_stream

_one_thread_at_a_time = threading.Lock()


class Transport:
    """One engine's way of moving tensors between the ranks of a mesh. Making it is collective.

    All the ranks of a group must make each collective. So a collective is made either inside
    `together`, or once `ask` has granted it.
    """

    def __init__(self, accelerator: Accelerator, mesh: Mesh, agreement: Agreement) -> None:
        self.accelerator, self.mesh, self.agreement = accelerator, mesh, agreement
        self.coordinator = mesh.coordinator
        self.device = torch.device(accelerator.current_device_name())
        self._collectives = accelerator.create_collectives()
        self.overlaps = self._collectives.overlaps(self._group(mesh.everyone))
        """Whether a collective runs beside compute, so that starting it early saves time."""
        self.shards_written: Any = None
        """An event that compute reaches when the last `together` is done with the shards."""
        self.waits = WaitClock(accelerator)
        self._waiting = partial(_Waiting, accelerator, agreement, self.waits)
        self._in_collective = partial(_InCollective, accelerator, agreement, self.waits)
        self._gathers = CommStream(accelerator, self.device, "gathers", self._in_collective)
        self._reductions = CommStream(accelerator, self.device, "reductions", self._in_collective)
        self.fingerprints = Fingerprints(mesh)
        self._collectives_begun = 0
        self._has_shared_memory = False

    def close(self) -> None:
        self._collectives.close()

    # ---- Keeping the ranks in step ---------------------------------------------------------------

    def ask(self, request: Request, start: Callable[[], None]) -> bool:
        """As `Agreement.ask`. `start` is to start one collective."""

        def start_or_serve() -> None:
            begun = self._collectives_begun
            try:
                self.waits.stop()
                start()
            except BaseException:
                if self._collectives_begun == begun and not self.agreement.broken_by:
                    self.agreement.keep_promise(request.subject, request.about)
                raise

        try:
            with self._waiting(f"ask for {request.about}"):
                return self.agreement.ask(request, start_or_serve)
        finally:
            if self.agreement.broken_by:
                self.close()

    def agree(self, kind: RequestKind, about: str, *, gives_up: bool = False) -> None:
        """As `Agreement.meet`."""
        try:
            with self._waiting(f"meet at {about}"):
                self.agreement.meet(Request(kind, about, gives_up=gives_up))
        finally:
            if self.agreement.broken_by:
                self.close()

    def meet(self, call: str, *, gives_up: bool = False) -> None:
        """Wait until every rank is in this call. Ranks in different ones all raise, naming both."""
        self.agree(RequestKind.CALL, call, gives_up=gives_up)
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
        self.fingerprints.note(f"differ {self.mesh.rank}", self.mesh.everyone)

    def waiting(self, name: str) -> AbstractContextManager[None]:
        """Around any other wait for ranks, so that profilers and the wait clock see it."""
        return self._waiting(name)

    # ---- Collectives -----------------------------------------------------------------------------

    def gather(
        self, subject: str, whole: torch.Tensor, own: torch.Tensor, among: RankGroup
    ) -> Handle:
        """Start filling `whole` with each rank's `own`, in the order of their ranks."""
        if torch.is_inference_mode_enabled():  # gloo's threads may not write to views made in it
            with torch.inference_mode(False):
                return self.gather(subject, whole, own, among)
        all_gather, group = self._collectives.all_gather, self._group(among)
        whole, own = as_bytes(whole), as_bytes(own)
        gather = partial(all_gather, whole, own, group)
        return self._start(self._gathers, f"gather {subject}", among, gather)

    def gather_ahead(
        self, subject: str, whole: torch.Tensor, own: torch.Tensor, among: RankGroup
    ) -> Handle:
        """As `gather`, for what prepares the collective that `ask` granted, which is still owed."""
        with self._in_several_steps(f"gather {subject}"):
            handle = self.gather(subject, whole, own, among)
        self._collectives_begun -= 1
        return handle

    def reduce(
        self, subject: str, shard: torch.Tensor, whole: torch.Tensor, group: ShardGroup
    ) -> Handle:
        """Start summing a flat's `whole` gradient into `shard`, which at stage 0 is all of it."""
        name, reduction = f"reduce {subject}", partial(self._start_reduction, shard, whole, group)
        with self._in_several_steps(name) if group.across or group.summed else nullcontext():
            return self._start(self._reductions, name, group.ranks, reduction)

    def all_reduce(self, subject: str, tensor: torch.Tensor) -> None:
        """Sum a tensor over the whole job, in place."""
        reduction = partial(self._collectives.all_reduce, tensor, self._group(self.mesh.everyone))
        self._start(self._reductions, f"reduce {subject}", self.mesh.everyone, reduction).wait()

    def broadcast(self, tensor: torch.Tensor, among: RankGroup, source: int = 0) -> None:
        """Give the group the values of its rank `source`."""
        with self._in_collective("broadcast"):
            self._collectives.broadcast(as_bytes(tensor), source, self._group(among)).wait()

    def send(self, tensor: torch.Tensor, among: RankGroup, destination: int) -> None:
        """To one rank of the group, which calls `receive`. Use both inside `together`."""
        with self._in_collective("send"):
            self._collectives.send(as_bytes(tensor), destination, self._group(among)).wait()

    def receive(self, tensor: torch.Tensor, among: RankGroup, source: int) -> None:
        with self._in_collective("receive"):
            self._collectives.receive(as_bytes(tensor), source, self._group(among)).wait()

    @contextmanager
    def aside(self, role: str) -> Iterator[None]:
        """For work on the shards that must not wait for compute, which may be waiting for it.

        Any thread may use it. The work has ended when the body has.
        """
        accelerator = self.accelerator
        with torch.inference_mode(False), torch.no_grad():
            if not accelerator.is_thread_safe():  # a rank lends only while its program is blocked
                with _one_thread_at_a_time:
                    yield
                return
            if threading.current_thread() is not threading.main_thread():
                accelerator.set_device(self.device.index or 0)
            with accelerator.stream(stream := side_stream(accelerator, self.device, role)):
                stream.wait_event(self.shards_written)
                yield
                stream.synchronize()

    # ---- Encoded collectives ---------------------------------------------------------------------

    @property
    def codec(self) -> CodecOp:
        return codec_of(self.accelerator)

    def gather_with(
        self, subject: str, among: RankGroup, start: Callable[[Links], Handle]
    ) -> Handle:
        """As `gather`, with the calls that `start` makes. It runs on the gathers' stream."""
        return self._start_with(self._gathers, f"gather {subject}", among, start)

    def reduce_with(
        self, subject: str, among: RankGroup, start: Callable[[Links], Handle]
    ) -> Handle:
        """As `reduce`, with the calls that `start` makes. It runs on the reductions' stream."""
        return self._start_with(self._reductions, f"reduce {subject}", among, start)

    # ---- Shared memory ---------------------------------------------------------------------------

    def allocate_shared(self, partition_bytes: int, among: RankGroup) -> SharedBuffer | None:
        """Memory with a partition for each rank of the group, if every such group can have it."""
        if among.size == 1:  # it would save little, and a forked child would share it
            return None
        with self._in_collective("allocate shared memory"):
            memory = self._collectives.shared_memory(self._group(among))
            shared = memory.allocate(partition_bytes) if memory else None
        if among.size < self.mesh.size and not all(self.coordinator.exchange(shared is not None)):
            return None
        self._has_shared_memory |= shared is not None
        return shared

    def can_reduce_terms(self, group: ShardGroup) -> bool:
        """Whether `reduce_terms` can serve that group. The first time, it is collective."""
        if group.across or group.summed:
            return False
        return self._collectives.shared_memory(self._group(group.ranks)) is not None

    def reduce_terms(
        self, subject: str, shard: torch.Tensor, terms: Sequence[Term], group: ShardGroup
    ) -> torch.Tensor:
        """As `SharedMemory.reduce_scatter`."""
        with self._in_collective(f"reduce {subject}"):
            memory = self._collectives.shared_memory(self._group(group.ranks))
            assert memory is not None
            self._note(f"reduce {subject}", group.ranks)
            return memory.reduce_scatter(shard, terms)

    # ---- Internals -------------------------------------------------------------------------------

    def _line_up(self, call: str) -> None:
        """Make sure that no other rank is still reading this one's shards."""
        self.agree(RequestKind.CALL, call)
        if self._has_shared_memory and not self.agreement.waits_for_ranks:
            self._barrier(call)

    def _barrier(self, call: str) -> None:
        self.all_reduce(call, torch.zeros(1, device=self.device))

    @contextmanager
    def _in_several_steps(self, name: str) -> Iterator[None]:
        """Around a collective that an interruption can leave half made.

        Nothing tells how far it got, so this rank leaves, or the others would wait for the rest.
        """
        try:
            with self.agreement.leaving_on_error(name):
                yield
        except BaseException:
            if self.agreement.broken_by:
                self.close()
            raise

    def _start_reduction(
        self, shard: torch.Tensor, whole: torch.Tensor, group: ShardGroup
    ) -> Handle:
        collectives = self._collectives
        if group.ranks.size == 1 < self.mesh.size:  # a library may copy it several times
            handle = DONE
            if shard is not whole:
                shard.copy_(whole)
        elif shard is whole:
            handle = collectives.all_reduce(whole, self._group(group.ranks))
        elif group.across is None:
            handle = collectives.reduce_scatter(shard, whole, self._group(group.ranks))
        else:
            partition = whole[group.partition_of(len(whole))]
            collectives.reduce_scatter(partition, whole, self._group(group.within)).wait()
            handle = collectives.reduce_scatter(shard, partition, self._group(group.across))
        if group.summed is None:
            return handle
        handle.wait()
        return collectives.all_reduce(shard, self._group(group.summed))

    def _group(self, among: RankGroup) -> Group:
        """A mesh's smaller groups are the engine's own already."""
        is_job = among.process_group is self.mesh.everyone.process_group
        return (is_job and self.agreement.private_group) or among.process_group

    def _start(
        self, stream: CommStream, name: str, among: RankGroup, call: Callable[[], Handle]
    ) -> Handle:
        def begin() -> Handle:
            self._note(name, among)
            return call()

        return stream.start(name, begin)

    def _start_with(
        self, stream: CommStream, name: str, among: RankGroup, start: Callable[[Links], Handle]
    ) -> Handle:
        """It begins with the library's first call. If encoding fails, `ask` can still serve it."""
        has_begun = False

        def group_of(ranks: RankGroup) -> Group:
            nonlocal has_begun
            if not has_begun:
                has_begun = True
                steps.enter_context(self._in_several_steps(name))
                self._note(name, among)
            return self._group(ranks)

        with ExitStack() as steps:
            return stream.start(name, partial(start, Links(self._collectives, group_of)))

    def _note(self, name: str, among: RankGroup) -> None:
        self._collectives_begun += 1
        self.fingerprints.note(name, among)


class _Waiting:
    """A named span in which this rank may be kept waiting. Profilers and the wait clock see it."""

    def __init__(
        self, accelerator: Accelerator, agreement: Agreement, clock: WaitClock, name: str
    ) -> None:
        self._accelerator, self._agreement, self._clock = accelerator, agreement, clock
        self._name = name

    def __enter__(self) -> None:
        self._accelerator.range_push(f"anyzero: {self._name}")
        self._agreement.note_wait(1)
        self._clock.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._agreement.note_wait(-1)
        self._clock.stop()
        self._accelerator.range_pop()


class _InCollective(_Waiting):
    """Such a span around a library's call, whose errors seldom say which rank has failed."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        super().__exit__(kind, error, traceback)
        if isinstance(error, CommunicationError):
            self._agreement.raise_if_broken("a collective")


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Copies go as bytes, so that they work for dtypes that the library does not know."""
    return (tensor if tensor.dim() == 1 else tensor.view(-1)).view(torch.uint8)


def summary(names: list[str]) -> str:
    """For the name of a call: short, yet different for different lists."""
    if len(names) <= 3:
        return ", ".join(names)
    return f"{names[0]} and {len(names) - 1} more, checksum {zlib.crc32(str(names).encode()):x}"
