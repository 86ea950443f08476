"""The calls of `torch.distributed` that move tensors among all ranks, for every device."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from anyzero.comm.operation import Operation, Work
from anyzero.comm.spelling import also_spelled
from anyzero.hal.collectives.interface import Group
from anyzero.hal.collectives.torch_collectives import all_gather_flat

Tensors = Sequence[torch.Tensor]


def broadcast(
    tensor: torch.Tensor,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
    **logging: Any,
) -> Work | None:
    call = Operation("broadcast", group, async_op, **logging)
    root = call.peer(src, group_src)
    data = call.writes(tensor, also_reads=root == dist.get_rank())
    if backend := call.corrections(data):
        return call.run(lambda: backend.broadcast(data, call.in_group(root), group))
    return call.run(lambda: dist.broadcast(data, root, group, async_op=True))


def all_gather(
    tensor_list: Tensors,
    tensor: torch.Tensor,
    group: Group = None,
    async_op: bool = False,
    **logging: Any,
) -> Work | None:
    call = Operation("all_gather", group, async_op, **logging)
    parts, mine = list(map(call.writes, tensor_list)), call.reads(tensor)
    return call.run(lambda: dist.all_gather(parts, mine, group, async_op=True))


@also_spelled(tensor="input_tensor")
@torch.inference_mode(False)  # gloo makes views of the output, and its threads write to them
def all_gather_into_tensor(
    output_tensor: torch.Tensor,
    input_tensor: torch.Tensor,
    group: Group = None,
    async_op: bool = False,
    **logging: Any,
) -> Work | None:
    call = Operation("all_gather_into_tensor", group, async_op, **logging)
    whole, shard = call.writes(output_tensor).view(-1), call.reads(input_tensor).view(-1)
    if backend := call.corrections(whole):
        return call.run(lambda: backend.all_gather(whole, shard, group))
    return call.run(lambda: all_gather_flat(whole, shard, group, async_op=True))


def gather(
    tensor: torch.Tensor,
    gather_list: Tensors | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
    **logging: Any,
) -> Work | None:
    call = Operation("gather", group, async_op, **logging)
    root = call.peer(dst, group_dst) if dst or group_dst is not None else 0
    mine, parts = call.reads(tensor), list(map(call.writes, gather_list or ())) or None
    return call.run(lambda: dist.gather(mine, parts, root, group, async_op=True))


def scatter(
    tensor: torch.Tensor,
    scatter_list: Tensors | None = None,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
    **logging: Any,
) -> Work | None:
    call = Operation("scatter", group, async_op, **logging)
    root = call.peer(src, group_src) if src or group_src is not None else 0
    mine, parts = call.writes(tensor), list(map(call.reads, scatter_list or ())) or None
    return call.run(lambda: dist.scatter(mine, parts, root, group, async_op=True))


@also_spelled(tensor="input")
def all_to_all_single(
    output: torch.Tensor,
    input: torch.Tensor,
    output_split_sizes: list[int] | None = None,
    input_split_sizes: list[int] | None = None,
    group: Group = None,
    async_op: bool = False,
    **logging: Any,
) -> Work | None:
    call = Operation("all_to_all_single", group, async_op, **logging)
    received, sent = call.writes(output), call.reads(input)
    splits = output_split_sizes, input_split_sizes
    if not any(splits) and (backend := call.corrections(sent)):
        return call.run(lambda: backend.all_to_all(received, sent, group))
    return call.run(lambda: dist.all_to_all_single(received, sent, *splits, group, async_op=True))


def all_to_all(
    output_tensor_list: Tensors,
    input_tensor_list: Tensors,
    group: Group = None,
    async_op: bool = False,
    **logging: Any,
) -> Work | None:
    call = Operation("all_to_all", group, async_op, **logging)
    outputs = [call.writes(part).view(-1) for part in output_tensor_list]
    inputs = [call.reads(part).view(-1) for part in input_tensor_list]
    if not call.is_on_gloo(inputs[0]):
        return call.run(lambda: dist.all_to_all(outputs, inputs, group, async_op=True))
    # gloo takes parts of different sizes only in the flat form.
    splits = list(map(len, outputs)), list(map(len, inputs))
    received, sent = outputs[0].new_empty(sum(splits[0])), torch.cat(inputs)
    call.then(lambda: list(map(torch.Tensor.copy_, outputs, received.split(splits[0]))))
    return call.run(lambda: dist.all_to_all_single(received, sent, *splits, group, async_op=True))
