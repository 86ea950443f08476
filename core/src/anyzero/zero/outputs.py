"""Find the tensors that a module lets out, and where they join the autograd graph."""

import gc
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType

import torch
from torch import nn
from torch.autograd.graph import Node

from anyzero._torch_private import node_number, view_base

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_NOT_DATA = (nn.Module, type, ModuleType, FunctionType, MethodType, CodeType, FrameType)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_MOST_OBJECTS = 10_000  # an output may refer to a whole data set


def tensors_in(values: Iterable[object], but_not_in: Iterable[object] = ()) -> list[torch.Tensor]:
    """Those among the values, and in containers and objects of any kind, the nearest first."""
    tensors, queue, seen = [], list(values), set(map(id, but_not_in))
    for value in queue:
        if type(value) in _PLAIN:
            continue
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif id(value) not in seen and not isinstance(value, _NOT_DATA):
            seen.add(id(value))
            if len(queue) < _MOST_OBJECTS:
                queue += gc.get_referents(value)
    return tensors


def stashed_on(module: nn.Module) -> list[object]:
    """Its own attributes. Parameters, buffers and children are not among them."""
    attributes = vars(module)
    return [attributes[name] for name in attributes.keys() - _OF_EVERY_MODULE]


def entry_nodes(outputs: list[torch.Tensor], first_node: int) -> list[Node]:
    """The nodes by which backward enters the call that made `outputs`. Inputs passed on are not."""
    # Editing a view in place drops its node from the graph, but its base's node stays.
    tensors = [*outputs, *(base for output in outputs if (base := view_base(output)) is not None)]
    nodes = (tensor.grad_fn for tensor in tensors)
    return [node for node in nodes if node is not None and node_number(node) >= first_node]
