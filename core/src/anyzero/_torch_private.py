"""Every private torch name that the core relies on."""

import torch
from torch.autograd.graph import Node
from torch.distributed.distributed_c10d import _get_default_store as default_store
from torch.nn.modules.batchnorm import _NormBase as NormWithRunningStatistics

__all__ = [
    "NormWithRunningStatistics",
    "default_store",
    "in_backward",
    "next_node_number",
    "node_number",
    "storage_users",
    "version",
    "view_base",
    "without_subclass_dispatch",
]

without_subclass_dispatch = torch._C.DisableTorchFunctionSubclass


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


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
