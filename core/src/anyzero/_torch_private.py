"""Every private torch name that the core relies on."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import Node
from torch.distributed.distributed_c10d import _get_process_group_store as store_of
from torch.nn.modules.batchnorm import _NormBase as NormWithRunningStatistics
from torch.utils._pytree import tree_map_only

__all__ = [
    "NormWithRunningStatistics",
    "after_backward",
    "collectives_started",
    "in_backward",
    "map_tensors",
    "next_node_number",
    "node_number",
    "running_node",
    "storage_users",
    "store_of",
    "version",
    "view_base",
    "without_subclass_dispatch",
]

without_subclass_dispatch = torch._C.DisableTorchFunctionSubclass


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when the backward that is running ends, unless that raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node() -> Node | None:
    """The node that backward is in. At the end of a nested backward, the one that started it."""
    return torch._C._current_autograd_node()  # type: ignore[no-any-return]


def collectives_started(group: Any) -> int:
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # some vendors' libraries keep no count
        return 0


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], nested: Any) -> Any:
    return tree_map_only(torch.Tensor, function, nested)


def next_node_number() -> int:
    """Autograd numbers a thread's nodes in order of creation, and runs the highest first."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def node_number(node: Node) -> int:
    return int(node._sequence_nr())


def storage_users(storage: torch.UntypedStorage) -> int:
    """It rises by one for each tensor that views the storage. Old CPU builds cannot tell."""
    count = getattr(torch._C, "_storage_Use_Count", None)
    return int(count(storage._cdata)) if count else 0


def version(tensor: torch.Tensor) -> int:
    """How many in-place writes the tensor has seen."""
    return tensor._version


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base
