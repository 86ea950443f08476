"""The default collectives: `torch.distributed`, on whichever library the group uses."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from anyzero.errors import CommunicationError
from anyzero.hal.collectives.interface import Call, Collectives, Handle, Handles, Kind, Reduction

# torch 2.13 deprecates the names that older releases have.
all_gather_flat = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_flat = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

# A send or a receive in a stream's queue would hold up the one that its peer is waiting for.
_ON_ALL_RANKS = frozenset(Kind) - {Kind.BARRIER, Kind.SEND, Kind.RECEIVE}


class TorchCollectives(Collectives):
    """Collectives on the process group's own library, such as NCCL or gloo."""

    _is_stream_ordered = False  # for a subclass with a constructor of its own

    def __init__(self, *, stream_ordered: bool = False) -> None:
        """`stream_ordered` is for a library whose blocking calls hold up a stream and not the host.

        Calls are then made that way. They run on the caller's stream, with its priority, and the
        library has no need of `record_stream`, which would make the allocator hold on to memory.
        """
        self._is_stream_ordered = stream_ordered

    def start(self, call: Call) -> Handle:
        try:
            return _Work(call.kind, self.launch(call))
        except RuntimeError as error:
            raise _failure(call.kind, error) from error

    def start_uneven(
        self, call: Call, output_sizes: Sequence[int], input_sizes: Sequence[int]
    ) -> Handle:
        is_async = not self._is_stream_ordered or _is_gloo(call)
        sizes = list(output_sizes), list(input_sizes)
        try:
            work = dist.all_to_all_single(call.output, call.input, *sizes, call.group, is_async)
        except RuntimeError as error:
            raise _failure(call.kind, error) from error
        return _Work(call.kind, work) if is_async else _Enqueued(call)

    def start_batch(self, calls: Sequence[Call]) -> Handle:
        operations = {Kind.SEND: dist.isend, Kind.RECEIVE: dist.irecv}
        batch = [
            dist.P2POp(operations[call.kind], call.input, _global_peer(call), call.group)
            for call in calls
        ]
        try:
            works = dist.batch_isend_irecv(batch)
        except RuntimeError as error:
            raise _failure(calls[0].kind, error) from error
        # A library that fuses the batch has one work for it all.
        return Handles([_Work(call.kind, work) for call, work in zip(calls, works, strict=False)])

    def launch(self, call: Call) -> Handle | None:
        """The library's work, or `None` if it is done. A subclass may make a call another way."""
        if self._is_stream_ordered and call.kind in _ON_ALL_RANKS and not _is_gloo(call):
            _launch(call, is_async=False)
            return _Enqueued(call)
        return _launch(call, is_async=True)  # type: ignore[no-any-return]


class _Enqueued:
    """The handle of a call that is in the current stream's queue. It keeps the call's tensors."""

    def __init__(self, call: Call) -> None:
        self._call, self._streams = call, torch.get_device_module(call.input.device)
        self._done = self._streams.current_stream().record_event()

    def wait(self) -> None:
        self._streams.current_stream().wait_event(self._done)


class _Work:
    """The handle of a library's work. It turns the library's errors into anyzero's."""

    def __init__(self, kind: Kind, work: Any) -> None:
        self._kind, self._work = kind, work

    def wait(self) -> None:
        work, self._work = self._work, None  # gloo's reduce-scatter copies again on each wait
        try:
            if work is not None:
                work.wait()
        except RuntimeError as error:
            raise _failure(self._kind, error) from error


def _launch(call: Call, is_async: bool) -> Any:
    group, output, input = call.group, call.output.view(-1), call.input.view(-1)
    reduction = getattr(dist.ReduceOp, call.reduction.name)
    peer = _global_peer(call)
    match call.kind:
        case Kind.ALL_GATHER:
            return all_gather_flat(output, input, group, async_op=is_async)
        case Kind.REDUCE_SCATTER if call.reduction is not Reduction.SUM and _is_gloo(call):
            # torch 2.5's gloo sums whatever is asked. Newer ones do no more than this.
            reduced = input.clone()
            dist.all_reduce(reduced, reduction, group)
            parts = reduced.view(dist.get_world_size(group), len(output))
            output.copy_(parts[dist.get_rank(group)])
            return None
        case Kind.REDUCE_SCATTER:
            return reduce_scatter_flat(output, input, reduction, group, async_op=is_async)
        case Kind.ALL_REDUCE:
            return dist.all_reduce(output, reduction, group, async_op=is_async)
        case Kind.BROADCAST:
            return dist.broadcast(output, peer, group, async_op=is_async)
        case Kind.ALL_TO_ALL:
            return dist.all_to_all_single(output, input, group=group, async_op=is_async)
        case Kind.BARRIER:
            return dist.barrier(group, async_op=True)
        case Kind.SEND:
            return dist.isend(input, peer, group)
        case Kind.RECEIVE:
            return dist.irecv(output, peer, group)


def _global_peer(call: Call) -> int:
    return call.peer if call.group is None else dist.get_global_rank(call.group, call.peer)


def _is_gloo(call: Call) -> bool:
    return f"{call.input.device.type}:gloo" in dist.get_backend_config(call.group)


def _failure(kind: Kind, error: RuntimeError) -> CommunicationError:
    return CommunicationError(
        f"The {kind.value} failed on rank {dist.get_rank()}. If another rank has stopped, "
        f"its output has the cause. The library said: {error}"
    )
