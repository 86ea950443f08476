"""Collectives between hosts: the library's, but for a reduce-scatter that sends fewer bytes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from anyzero.hal.collectives import Call, Group, Handle, Kind, Reduction, TorchCollectives
from anyzero_cpu.shared_memory import Neighbours
from anyzero_cpu.storage import RecyclingPool


class Network(TorchCollectives):
    """gloo's collectives, with a reduce-scatter in which each host sends each other one sum.

    gloo's own reduce-scatter is an all-reduce, which sends more.
    """

    def __init__(self, neighbours: Callable[[Group], Neighbours | None]) -> None:
        self._neighbours, self._pool = neighbours, RecyclingPool()

    def launch(self, call: Call) -> Handle | None:
        is_sum = call.reduction is Reduction.SUM and call.input.is_floating_point()
        if call.kind is Kind.REDUCE_SCATTER and is_sum and call.input.is_cpu and call.input.numel():
            return self._reduce_scatter(call)
        return super().launch(call)

    def close(self) -> None:
        self._pool.clear()

    def _reduce_scatter(self, call: Call) -> Handle:
        shard, neighbours = call.output.view(-1), self._neighbours(call.group)
        rank, ranks = dist.get_rank(call.group), dist.get_world_size(call.group)
        per_host = neighbours.ranks if neighbours and neighbours.can_run(call) else 1
        sent = call.input.view(ranks // per_host, -1)
        buffers = [self._rows(len(sent), shard)]
        if neighbours and per_host > 1:
            buffers.append(self._rows(len(sent), shard))
            for for_host, total in zip(sent, buffers[1], strict=True):
                neighbours.run(Kind.REDUCE_SCATTER, total, for_host)
            sent = buffers[1]
        # A rank deals only with those that have the same place on their own hosts.
        sizes = [int((other - rank) % per_host == 0) for other in range(ranks)]
        work = dist.all_to_all_single(buffers[0], sent, sizes, sizes, call.group, async_op=True)
        return _Sum(work, shard, buffers, self._pool)

    def _rows(self, count: int, like: torch.Tensor) -> torch.Tensor:
        self._pool.allocate(storage := torch.UntypedStorage(0, device="cpu"), count * like.nbytes)
        return like.new_empty(0).set_(storage)[: count * len(like)].view(count, -1)


@dataclass(frozen=True)
class _Sum:
    """The handle of a reduce-scatter, which adds up what the hosts sent when it is waited for."""

    work: Handle
    shard: torch.Tensor
    buffers: list[torch.Tensor]
    """What is received, and then what is sent if that is not the caller's."""
    pool: RecyclingPool

    def wait(self) -> None:
        self.work.wait()
        torch.sum(self.buffers[0], 0, out=self.shard)
        for buffer in self.buffers:
            self.pool.free(buffer.untyped_storage())
