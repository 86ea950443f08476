"""The default collectives: `torch.distributed`, on whichever library the group uses."""

from typing import Any

import torch.distributed as dist

from anyzero.errors import CommunicationError
from anyzero.hal.collectives.interface import Call, Collectives, Group, Handle, Kind, Reduction

# torch 2.13 deprecates the names that older releases have.
all_gather_flat = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_flat = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class TorchCollectives(Collectives):
    """Collectives on the process group's own library, such as NCCL or gloo."""

    def start(self, call: Call) -> Handle:
        try:
            return _Work(call.kind, self.launch(call))
        except RuntimeError as error:
            raise _failure(call.kind, error) from error

    def launch(self, call: Call) -> Handle | None:
        """The library's work, or `None` if it is done. A subclass may make a call another way."""
        return _launch(call)  # type: ignore[no-any-return]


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


def _launch(call: Call) -> Any:
    group, output, input = call.group, call.output.view(-1), call.input.view(-1)
    reduction = getattr(dist.ReduceOp, call.reduction.name)
    peer = call.peer if group is None else dist.get_global_rank(group, call.peer)
    match call.kind:
        case Kind.ALL_GATHER:
            return all_gather_flat(output, input, group, async_op=True)
        case Kind.REDUCE_SCATTER if call.reduction is not Reduction.SUM and _is_gloo(group):
            # torch 2.5's gloo sums whatever is asked. Newer ones do no more than this.
            reduced = input.clone()
            dist.all_reduce(reduced, reduction, group)
            parts = reduced.view(dist.get_world_size(group), len(output))
            output.copy_(parts[dist.get_rank(group)])
            return None
        case Kind.REDUCE_SCATTER:
            return reduce_scatter_flat(output, input, reduction, group, async_op=True)
        case Kind.ALL_REDUCE:
            return dist.all_reduce(output, reduction, group, async_op=True)
        case Kind.BROADCAST:
            return dist.broadcast(output, peer, group, async_op=True)
        case Kind.ALL_TO_ALL:
            return dist.all_to_all_single(output, input, group=group, async_op=True)
        case Kind.BARRIER:
            return dist.barrier(group, async_op=True)
        case Kind.SEND:
            return dist.isend(input, peer, group)
        case Kind.RECEIVE:
            return dist.irecv(output, peer, group)


def _is_gloo(group: Group) -> bool:
    return "gloo" in dist.get_backend(group)


def _failure(kind: Kind, error: RuntimeError) -> CommunicationError:
    return CommunicationError(
        f"The {kind.value} failed on rank {dist.get_rank()}. If another rank has stopped, "
        f"its output has the cause. The library said: {error}"
    )
