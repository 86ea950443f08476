"""The ranks of a group that are on this host, and what they do through their channel."""

import os
import threading
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from anyzero.errors import CommunicationError
from anyzero.hal.collectives import (
    DONE,
    Call,
    Handle,
    Handles,
    Kind,
    Reduction,
    SharedBuffer,
    SharedMemory,
    Term,
)
from anyzero_cpu import heap, memory_file, native
from anyzero_cpu.mapping import Mapping, mappings_work
from anyzero_cpu.memory_file import UNAVAILABLE, Invitation

_COPIES = (Kind.ALL_GATHER, Kind.BROADCAST, Kind.ALL_TO_ALL)
_SUMS = (Kind.REDUCE_SCATTER, Kind.ALL_REDUCE)

_LARGE_BYTES = 4 << 20
_GATHERED_BYTES = 256 << 10


class Neighbours(SharedMemory):
    """The ranks of a group that are on this host, joined by a channel in shared memory."""

    def __init__(self, channel: Any, local_rank: int, ranks: int, is_whole_group: bool) -> None:
        super().__init__(ranks)
        self.is_whole_group = is_whole_group
        self._channel, self._local_rank, self._dtypes = channel, local_rank, native.dtype_codes()
        self._inboxes = [_Inbox(channel, sender) for sender in range(ranks)]

    def can_run(self, call: Call) -> bool:
        is_summable = call.reduction is Reduction.SUM and call.input.dtype in self._dtypes
        return call.input.is_cpu and (call.kind in _COPIES or (call.kind in _SUMS and is_summable))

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
            case Kind.ALL_TO_ALL:
                sizes = [input.numel() // self.ranks] * self.ranks
                self.all_to_all(output, input, sizes, sizes)

    def can_reduce_by_gathering(self, call: Call) -> bool:
        """The kernels only sum floats. Any other small all-reduce is still quicker than gloo's."""
        is_small = call.input.nbytes <= _GATHERED_BYTES
        return call.kind is Kind.ALL_REDUCE and call.input.is_cpu and is_small

    def reduce_by_gathering(self, values: torch.Tensor, reduction: Reduction) -> None:
        terms = values.new_empty(self.ranks, *values.shape)
        self.run(Kind.ALL_GATHER, terms, values)
        reduce = {Reduction.SUM: terms.sum, Reduction.MAX: terms.amax, Reduction.MIN: terms.amin}
        values.data.copy_(reduce[reduction](0))  # type: ignore[operator]

    def all_to_all(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_sizes: Sequence[int],
        input_sizes: Sequence[int],
    ) -> None:
        width = input.element_size()
        parts = ([size * width for size in sizes] for sizes in (output_sizes, input_sizes))
        _call(self._channel.all_to_all, output.data_ptr(), input.data_ptr(), *parts)

    def includes(self, call: Call) -> bool:
        """Whether a message is a host tensor, for or from one of these ranks."""
        is_here = call.peer // self.ranks == dist.get_rank(call.group) // self.ranks
        return is_here and call.input.is_cpu

    def start_batch(self, calls: Sequence[Call]) -> Handle:
        """Send now, and receive when the handle is waited for."""
        receives = []
        for call in calls:
            peer, data = call.peer % self.ranks, call.input
            if call.kind is Kind.SEND:
                _call(self._channel.send, peer, data.data_ptr(), data.nbytes)
            else:
                receives.append(self._inboxes[peer].expect(data))
        return Handles(receives) if receives else DONE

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


class _Inbox:
    """The tensors that await one rank's messages, oldest first."""

    def __init__(self, channel: Any, sender: int) -> None:
        self._channel, self._sender = channel, sender
        self._tensors: deque[torch.Tensor] = deque()
        self._expected = self._received = 0
        self._receiving = threading.Lock()

    def expect(self, tensor: torch.Tensor) -> Handle:
        self._tensors.append(tensor)
        self._expected += 1
        return _Receive(self, self._expected)

    def receive_up_to(self, number: int) -> None:
        with self._receiving:
            while self._received < number:
                tensor = self._tensors[0]
                _call(self._channel.receive, self._sender, tensor.data_ptr(), tensor.nbytes)
                self._tensors.popleft()
                self._received += 1


@dataclass
class _Receive:
    """The handle of a message. Waiting for it also takes in the sender's earlier ones."""

    inbox: _Inbox
    number: int

    def wait(self) -> None:
        self.inbox.receive_up_to(self.number)


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except native.load().PeerError as error:
        raise CommunicationError(str(error)) from None
