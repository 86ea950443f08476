"""The reducing calls of `torch.distributed`, for every device."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from anyzero.comm.operation import Operation, Work
from anyzero.comm.spelling import also_spelled
from anyzero.hal.collectives.interface import Group, Reduction
from anyzero.hal.collectives.torch_collectives import reduce_scatter_flat


def all_reduce(
    tensor: torch.Tensor,
    op: Any = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    **logging: Any,
) -> Work | None:
    call = Operation("all_reduce", group, async_op, **logging)
    data = call.writes(tensor, also_reads=True)
    return call.run(lambda: _all_reduce(call, data, op))


def reduce(
    tensor: torch.Tensor,
    dst: int | None = None,
    op: Any = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
    **logging: Any,
) -> Work | None:
    call = Operation("reduce", group, async_op, **logging)
    root = call.peer(dst, group_dst)
    is_root = root == dist.get_rank()
    # gloo leaves partial sums in the other ranks' tensors.
    data = call.writes(tensor, also_reads=True) if is_root else call.reads(tensor).clone()

    def start() -> Any:
        if call.corrections(data):
            return _all_reduce(call, data, op)
        return dist.reduce(data, root, _without_average(call, op, data, data), group, True)

    return call.run(start)


def reduce_scatter(
    output: torch.Tensor,
    input_list: Sequence[torch.Tensor],
    op: Any = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    **logging: Any,
) -> Work | None:
    call = Operation("reduce_scatter", group, async_op, **logging)
    whole = torch.cat([call.reads(part).view(-1) for part in input_list])
    shard, lengths = call.writes(output), [part.numel() for part in input_list]
    return call.run(lambda: _reduce_scatter(call, shard, whole, lengths, op))


@also_spelled(output_tensor="output", tensor="input")
def reduce_scatter_tensor(
    output: torch.Tensor,
    input: torch.Tensor,
    op: Any = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    **logging: Any,
) -> Work | None:
    call = Operation("reduce_scatter_tensor", group, async_op, **logging)
    shard, whole = call.writes(output), call.reads(input).view(-1)
    if op == ReduceOp.AVG or call.is_on_gloo(whole):  # these write to it
        whole = whole.clone()
    return call.run(lambda: _reduce_scatter(call, shard, whole, [shard.numel()] * call.ranks, op))


def _all_reduce(call: Operation, data: torch.Tensor, op: Any) -> Any:
    op = _without_average(call, op, data, data)
    if (backend := call.corrections(data)) and (reduction := _reduction(op)):
        return backend.all_reduce(data, call.group, reduction)
    return dist.all_reduce(data, op, call.group, async_op=True)


def _reduce_scatter(
    call: Operation, shard: torch.Tensor, whole: torch.Tensor, lengths: list[int], op: Any
) -> Any:
    if (len(lengths), sum(lengths)) != (call.ranks, whole.numel()) or (
        lengths[call.rank] != shard.numel()
    ):
        raise ValueError(
            f"The input must have a part for each of {call.ranks} ranks, and this rank's must "
            f"have the output's {shard.numel()} elements. It has {whole.numel()} in all."
        )
    if call.is_on_gloo(whole) or len(set(lengths)) > 1:
        # gloo's own is an all-reduce too, and torch 2.5's sums whatever is asked.
        pending = _all_reduce(call, whole, op)
        call.then(lambda: shard.view(-1).copy_(whole.split(lengths)[call.rank]))
        return pending
    op = _without_average(call, op, whole, shard)
    if (backend := call.corrections(whole)) and (reduction := _reduction(op)):
        return backend.reduce_scatter(shard, whole, call.group, reduction)
    return reduce_scatter_flat(shard.view(-1), whole, op, call.group, async_op=True)


def _without_average(call: Operation, op: Any, terms: torch.Tensor, total: torch.Tensor) -> Any:
    """Not every library has an average, so it becomes a sum and a division."""
    if op != ReduceOp.AVG:
        return op
    if terms.dtype == torch.float16:  # whose sum could overflow
        terms.div_(call.ranks)
    else:
        is_whole = not (total.is_floating_point() or total.is_complex())
        call.then(lambda: total.div_(call.ranks, rounding_mode="trunc" if is_whole else None))
    return ReduceOp.SUM


def _reduction(op: Any) -> Reduction | None:
    return next((known for known in Reduction if op == getattr(ReduceOp, known.name)), None)
