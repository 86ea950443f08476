"""Find where a module's outputs join the autograd graph."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass

import torch
from torch.autograd.graph import Node

from anyzero._torch_private import node_number, view_base


def tensors_in(output: object) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, Mapping):
        yield from tensors_in(list(output.values()))
    elif is_dataclass(output):
        yield from tensors_in([getattr(output, field.name, None) for field in fields(output)])
    elif isinstance(output, list | tuple):
        for item in output:
            yield from tensors_in(item)


def entry_nodes(outputs: list[torch.Tensor], first_node: int) -> set[Node]:
    """The nodes by which backward enters the call that made `outputs`. Inputs passed on are not."""
    # Editing a view in place drops its node from the graph, but its base's node stays.
    tensors = [*outputs, *(base for output in outputs if (base := view_base(output)) is not None)]
    nodes = (tensor.grad_fn for tensor in tensors)
    return {node for node in nodes if node is not None and node_number(node) >= first_node}
