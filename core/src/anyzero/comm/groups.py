"""Barriers, calls on Python objects, and DeepSpeed's questions about groups."""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import wraps
from inspect import signature
from typing import Any

import torch.distributed as dist

from anyzero.comm.operation import Operation, Work
from anyzero.hal.accelerator import get_accelerator
from anyzero.hal.collectives.interface import Group


def barrier(
    group: Group = None,
    async_op: bool = False,
    device_ids: list[int] | None = None,
    timeout: timedelta | None = None,
    **logging: Any,
) -> Work | None:
    call = Operation("barrier", group, async_op, **logging)
    limit = {"timeout": timeout} if timeout else {}  # older releases of torch take none
    accelerator = get_accelerator()
    if device_ids is None and accelerator.library_needs_device() and not call.takes_host_tensors():
        device_ids = [accelerator.current_device()]
    return call.run(lambda: dist.barrier(group, True, device_ids, **limit))


def _logged(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch's own blocking call, which takes no tensors and so works on every backend."""
    parameters = signature(function)

    @wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        logging = {key: keywords.pop(key) for key in {"prof", "log_name", "debug"} & {*keywords}}
        group = parameters.bind(*args, **keywords).arguments.get("group")
        results = [None]
        operation = Operation(function.__name__, group, **logging)
        operation.run(lambda: results.append(function(*args, **keywords)))
        return results[-1]

    return call


monitored_barrier = _logged(dist.monitored_barrier)
all_gather_object = _logged(dist.all_gather_object)
broadcast_object_list = _logged(dist.broadcast_object_list)
gather_object = _logged(dist.gather_object)
scatter_object_list = _logged(dist.scatter_object_list)
send_object_list = _logged(dist.send_object_list)
recv_object_list = _logged(dist.recv_object_list)


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def get_world_group() -> Any:
    return dist.group.WORLD


def get_global_rank(group: Group = None, group_rank: int = 0) -> int:
    return dist.get_global_rank(group or get_world_group(), group_rank)


def get_all_ranks_from_group(group: Group = None) -> list[int]:
    return dist.get_process_group_ranks(group or get_world_group())


def has_all_gather_into_tensor() -> bool:
    return True


def has_reduce_scatter_tensor() -> bool:
    return True
