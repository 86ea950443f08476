"""The ranks of a group that are on this host, and what they do through their channel."""

import os
from array import array
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch

from anyzero.errors import CommunicationError
from anyzero.hal.collectives import Call, Kind, Reduction, SharedBuffer, SharedMemory, Term
from anyzero_cpu import heap, memory_file, native
from anyzero_cpu.mapping import Mapping, mappings_work
from anyzero_cpu.memory_file import UNAVAILABLE, Invitation

COPIES = (Kind.ALL_GATHER, Kind.BROADCAST)
SUMS = (Kind.REDUCE_SCATTER, Kind.ALL_REDUCE)

_LARGE_BYTES = 4 << 20


class Neighbours(SharedMemory):
    """The ranks of a group that are on this host, joined by a channel in shared memory."""

    def __init__(self, channel: Any, local_rank: int, ranks: int, is_whole_group: bool) -> None:
        super().__init__(ranks)
        self.is_whole_group = is_whole_group
        self._channel, self._local_rank, self._dtypes = channel, local_rank, native.dtype_codes()

    def can_run(self, call: Call) -> bool:
        is_summable = call.reduction is Reduction.SUM and call.input.dtype in self._dtypes
        return call.input.is_cpu and (call.kind in COPIES or is_summable)

    def run(self, kind: Kind, output: torch.Tensor, input: torch.Tensor, source: int = 0) -> None:
        channel, target, dtype = self._channel, output.data_ptr(), self._dtypes.get(input.dtype)
        match kind:
            case Kind.ALL_GATHER:
                _call(channel.all_gather, target, input.data_ptr(), input.nbytes)
            case Kind.BROADCAST:
                _call(channel.broadcast, target, output.nbytes, source)
            case Kind.REDUCE_SCATTER:
                _call(channel.reduce_scatter, target, input.data_ptr(), output.numel(), dtype)
            case Kind.ALL_REDUCE:
                _call(channel.all_reduce, target, output.numel(), dtype)

    def reduce_terms(self, shard: torch.Tensor, terms: Sequence[Term]) -> torch.Tensor:
        if not shard.is_cpu:
            raise ValueError(f"shard must be on cpu, not on {shard.device}.")
        if shard.nbytes * self.ranks >= _LARGE_BYTES:
            heap.keep_free_memory()  # the terms are autograd's tensors, which all go at once
        rows = [(start, values.numel(), values.data_ptr(), by) for start, values, by in terms]
        dtype = self._dtypes[shard.dtype]
        totals = _call(self._channel.reduce_terms, shard.data_ptr(), rows, shard.numel(), dtype)
        return torch.frombuffer(array("f", totals), dtype=torch.float32)

    def allocate(self, part_bytes: int) -> SharedBuffer | None:
        mapping, invitation = None, Invitation()
        with ExitStack() as files:
            with suppress(*UNAVAILABLE):
                if self._local_rank == 0:
                    invitation = memory_file.create("anyzero.weights", part_bytes * self.ranks)
                    files.callback(os.close, invitation.fd)
            numbers = torch.tensor(invitation, device="cpu")
            self.run(Kind.BROADCAST, numbers, numbers)
            with suppress(*UNAVAILABLE):
                files.callback(os.close, fd := memory_file.accept(Invitation(*numbers.tolist())))
                mapping = Mapping(fd, self._local_rank, part_bytes) if mappings_work() else None
            missing = torch.tensor([mapping is None], dtype=torch.float32, device="cpu")
            self.run(Kind.ALL_REDUCE, missing, missing)
        return None if missing else mapping

    def close(self) -> None:
        self._channel.close()


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except native.load().PeerError as error:
        raise CommunicationError(str(error)) from None
