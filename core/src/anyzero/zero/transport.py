"""The choke point: every collective that the engine makes passes through here."""

import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from anyzero.comm import Group, Handle, SharedBuffer, Term
from anyzero.errors import CommunicationError
from anyzero.hal.accelerator import Accelerator
from anyzero.mesh.coordinator import Coordinator
from anyzero.zero.agreement.board import Kind, describe_mismatch
from anyzero.zero.agreement.lockstep import Lockstep
from anyzero.zero.comm_stream import CommStream
from anyzero.zero.grid import Grid
from anyzero.zero.stopwatch import Stopwatch


class Transport:
    """All ranks make each collective: inside `together`, or once `agree` has granted it."""

    def __init__(self, accelerator: Accelerator, group: Group = None) -> None:
        self.accelerator, self.group = accelerator, group
        self.device = torch.device(accelerator.current_device_name())
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        self.grid = Grid(self.rank, self.ranks, groups=1, within=group)
        self.agreement, self.coordinator = Lockstep(), Coordinator.of(group)
        self._collectives = accelerator.create_collectives()
        self._waiting = Stopwatch()
        self._gathers = CommStream(accelerator, self._in_collective)
        self._reductions = CommStream(accelerator, self._in_collective)
        self._history = 0
        self._is_read_by_others = False

    @property
    def process_group(self) -> Any:
        return self.group or dist.group.WORLD

    @cached_property
    def overlaps(self) -> bool:
        """The first time, it is collective."""
        return self._collectives.overlaps(self.group)

    @cached_property
    def reduces_terms(self) -> bool:
        """Whether `reduce_terms` can be used. The first time, it is collective."""
        return self.grid.groups == 1 and self._collectives.shared_memory(self.group) is not None

    @property
    def waited_seconds(self) -> float:
        """How long the host has been in collectives, or waiting for other ranks."""
        return self._waiting.seconds

    def agree(self, kind: Kind, about: str, *subject: Any, **options: Any) -> bool:
        try:
            with self._waiting:
                return self.agreement.request(kind, about, *subject, **options)
        finally:
            if self.agreement.broken_by:
                self.close()

    def meet(self, call: str) -> None:
        """Wait until every rank is in this call. Ranks in different ones all raise, naming both."""
        self.agree(Kind.CALL, call)
        if type(self.agreement) is Lockstep and self.ranks > 1:
            calls = self.exchange(call)
            for rank, other in enumerate(calls):
                if other != calls[0]:
                    raise CommunicationError(describe_mismatch(calls[0], rank, other))

    @contextmanager
    def together(self, call: str, *, every_step: bool = False) -> Iterator[None]:
        """A call that every rank makes. Meanwhile none runs the model, so shards may be written.

        Ranks in lockstep can compare calls only through the device, which is too slow `every_step`.
        """
        self._line_up(call) if every_step else self.meet(call)
        with self.agreement.reporting(call):
            yield
        self.shards_written = self.accelerator.current_stream().record_event()
        self._line_up(f"the end of {call}")

    def allocate_shared(self, piece_bytes: int) -> SharedBuffer | None:
        """Memory of which the ranks of a group have a piece each, if all groups can have it."""
        if self.grid.size == 1:  # it would save little, and a forked child would share it
            return None
        with self._in_collective():
            memory = self._collectives.shared_memory(self.grid.within)
            shared = memory.allocate(piece_bytes) if memory else None
        if self.grid.groups > 1 and not all(self.exchange(shared is not None)):
            return None
        self._is_read_by_others |= shared is not None
        return shared

    @torch.inference_mode(False)  # gloo's threads may not write to views made in inference mode
    def gather(
        self, subject: str, whole: torch.Tensor, shard: torch.Tensor, among: Group
    ) -> Handle:
        self._note("gather", subject)
        return self._gathers.start(
            lambda: self._collectives.all_gather(as_bytes(whole), as_bytes(shard), among)
        )

    def reduce(self, subject: str, shard: torch.Tensor, whole: torch.Tensor) -> Handle:
        """Sum `whole` over the ranks into `shard`, which is one part of it or is all of it."""
        self._note("reduce", subject)
        if shard is whole:
            return self._reductions.start(lambda: self._collectives.all_reduce(whole, self.group))
        return self._reductions.start(lambda: self._reduce_scatter(shard, whole))

    def reduce_terms(
        self, subject: str, shard: torch.Tensor, terms: Sequence[Term]
    ) -> torch.Tensor:
        """As `SharedMemory.reduce_scatter`."""
        self._note("reduce", subject)
        with self._in_collective():
            memory = self._collectives.shared_memory(self.group)
            assert memory is not None
            return memory.reduce_scatter(shard, terms)

    def broadcast(self, subject: str, tensor: torch.Tensor, source: int) -> None:
        self._note("broadcast", subject)
        with self._in_collective():
            self._collectives.broadcast(as_bytes(tensor), source, self.group).wait()

    def share(self, value: Any, source: int) -> Any:
        """Give every rank the source's value, which is anything that JSON can hold."""
        encoded = json.dumps(value).encode()
        length = torch.tensor([len(encoded)], device=self.device)
        self.broadcast("a length", length, source)
        text = self._on_device(encoded if self.rank == source else b"", int(length))
        self.broadcast("a message", text, source)
        return json.loads(text.cpu().numpy().tobytes())

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value, which is anything that JSON can hold."""
        encoded = json.dumps(value).encode()
        lengths = self._stack("lengths", torch.tensor([len(encoded)], device=self.device))
        texts = self._stack("messages", self._on_device(encoded, int(lengths.max())))
        return [json.loads(text.tobytes()) for text in texts.numpy()]

    def take_fingerprint(self, more: object) -> int:
        """A digest of `more`, and of the calls since the last one. It is exact in fp32."""
        self._note("check", str(more))
        fingerprint, self._history = self._history % (1 << 24), 0
        return fingerprint

    def close(self) -> None:
        self._collectives.close()

    def _line_up(self, call: str) -> None:
        self.agree(Kind.CALL, call)
        if self._is_read_by_others and type(self.agreement) is Lockstep:  # which never waits
            nothing = torch.zeros(1, device=self.device)
            self.reduce(call, nothing, nothing).wait()

    def _reduce_scatter(self, shard: torch.Tensor, whole: torch.Tensor) -> Handle:
        grid, reduce_scatter = self.grid, self._collectives.reduce_scatter
        if grid.groups == 1:
            return reduce_scatter(shard, whole, self.group)
        piece = whole[grid.piece_of(len(whole))]
        reduce_scatter(piece, whole, grid.within).wait()
        return reduce_scatter(shard, piece, grid.across)

    @contextmanager
    def _in_collective(self) -> Iterator[None]:
        try:
            with self._waiting:
                yield
        except CommunicationError:
            self.agreement.raise_if_broken("a collective")
            raise

    def _on_device(self, text: bytes, length: int) -> torch.Tensor:
        return torch.frombuffer(bytearray(text.ljust(length)), dtype=torch.uint8).to(self.device)

    def _stack(self, subject: str, own: torch.Tensor) -> torch.Tensor:
        rows = own.new_empty(self.ranks, len(own))
        self.gather(subject, rows, own, self.group).wait()
        return rows.cpu()

    def _note(self, action: str, subject: str) -> None:
        self._history = zlib.crc32(f"{action} {subject}".encode(), self._history)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Copies go as bytes, so that they work for dtypes that the library does not know."""
    return tensor.view(-1).view(torch.uint8)


def summary(names: list[str]) -> str:
    """For the name of a call: short, yet different for different lists."""
    if len(names) <= 3:
        return ", ".join(names)
    return f"{names[0]} and {len(names) - 1} more, checksum {zlib.crc32(str(names).encode()):x}"
