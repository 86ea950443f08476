"""The point-to-point calls of `torch.distributed`, for every device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from anyzero.comm.operation import Operation, Work
from anyzero.hal.collectives.interface import Group


def isend(
    tensor: torch.Tensor,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
    **logging: Any,
) -> Work | None:
    call = Operation("isend", group, async_op=True, **logging)
    data, peer = call.reads(tensor), call.peer(dst, group_dst)
    if backend := call.corrections(data):
        return call.run(lambda: backend.send(data, call.in_group(peer), group))
    return call.run(lambda: dist.isend(data, peer, group, tag))


def irecv(
    tensor: torch.Tensor,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
    **logging: Any,
) -> Work | None:
    call = Operation("irecv", group, async_op=True, **logging)
    data = call.writes(tensor)
    peer = src if group_src is None else call.peer(src, group_src)
    if peer is not None and (backend := call.corrections(data)):
        return call.run(lambda: backend.receive(data, call.in_group(peer), group))
    return call.run(lambda: dist.irecv(data, peer, group, tag))


def send(
    tensor: torch.Tensor,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
    **logging: Any,
) -> None:
    if work := isend(tensor, dst, group, tag, group_dst, **{"log_name": "send", **logging}):
        work.wait()


def recv(
    tensor: torch.Tensor,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
    **logging: Any,
) -> int:
    """Returns the sender's global rank, or -1 on a rank outside the group."""
    call = Operation("recv", group, **logging)
    if src is None and group_src is None:
        data, senders = call.writes(tensor), [-1]
        call.run(lambda: senders.append(dist.recv(data, None, group, tag)))
        return senders[-1]
    if work := irecv(tensor, src, group, tag, group_src, **{"log_name": "recv", **logging}):
        work.wait()
    return call.peer(src, group_src) if work else -1


@dataclass
class P2POp:
    """One message of a batch. `op` is `isend` or `irecv`, from here or from torch."""

    op: Callable[..., Any]
    tensor: torch.Tensor
    peer: int | None = None
    group: Group = None
    tag: int = 0
    group_peer: int | None = None

    def __post_init__(self) -> None:
        if self.op not in (isend, irecv, dist.isend, dist.irecv):
            raise ValueError(f"The op of a P2POp must be isend or irecv, not {self.op!r}.")


def batch_isend_irecv(p2p_op_list: Sequence[P2POp | dist.P2POp], **logging: Any) -> list[Work]:
    calls, batch = [], []
    for message in p2p_op_list:
        sends = message.op in (isend, dist.isend)
        call = Operation("batch_isend_irecv", message.group, async_op=True, **logging)
        data = call.reads(message.tensor) if sends else call.writes(message.tensor)
        peer = message.peer
        if peer is None:
            peer = call.peer(None, message.group_peer)
        op = dist.isend if sends else dist.irecv
        calls.append(call)
        batch.append(dist.P2POp(op, data, peer, message.group, message.tag))
    started = dist.batch_isend_irecv(batch)
    if len(started) != len(calls):  # a library that fuses the batch has one handle for it all
        started = started * len(calls)
    works = (call.run(partial(started.__getitem__, index)) for index, call in enumerate(calls))
    return list(filter(None, works))
