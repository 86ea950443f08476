"""A module's call in forward, and where a backward will first meet the nodes that it made."""

import gc
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType

import torch
from torch import nn
from torch.autograd.graph import Node

from anyzero._torch_private import node_number, unwrapped, view_base
from anyzero.zero.params.unit import Unit

_LEAVES = 1 << 63  # the nodes that accumulate gradients have numbers above it
_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_NOT_DATA = (nn.Module, type, ModuleType, FunctionType, MethodType, CodeType, FrameType)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_MOST_OBJECTS = 10_000  # an output may refer to a whole data set


@dataclass(eq=False, slots=True)
class ModuleCall:
    """One call of a module in forward: the units that it used, and the graph nodes that it made.

    Autograd's hooks keep it alive, so it holds only the numbers of nodes, and never a node.
    They last until backward, so it shares what containers it can, to spare Python's collector.
    """

    units: Sequence[Unit]
    """The units that the module needs and that no caller was already holding."""
    held: frozenset[Unit]
    """All that stay unsharded while it runs: its own units, and those of its callers."""
    kept: set[Unit]
    """The units that were read from outside their modules. The calls of a forward share the set."""
    first_node: int
    last_node: int = -1
    hooked: dict[int, None] = field(default_factory=dict)
    """The nodes that tell us when backward comes to them. The collector passes over such a dict."""

    @property
    def has_tail(self) -> bool:
        """Whether it made nodes that backward would run before any that is hooked."""
        return self.last_node >= self.first_node and self.last_node not in self.hooked


def ways_in(root: Node, calls: Iterable[ModuleCall]) -> Iterator[tuple[ModuleCall, Node]]:
    """For each call that a backward from `root` reaches, the first of its nodes that it will run.

    That is the one with the highest number. The search heads straight for each call's last node,
    and so skips most of the graph, unless backward does not pass through one of those.
    """
    nodes = {node_number(root): root}
    frontier = list(nodes)
    for call in sorted(calls, key=lambda call: -call.last_node):
        above = bisect_left(frontier, call.last_node)
        while above < len(frontier) and frontier[above] != call.last_node:
            for node, _ in nodes[frontier.pop(above)].next_functions:
                if node and (number := node_number(node)) < _LEAVES and number not in nodes:
                    nodes[number] = node
                    insort(frontier, number)
            above = bisect_left(frontier, call.last_node)
        if not frontier:
            return
        if (highest := frontier[min(above, len(frontier) - 1)]) >= call.first_node:
            yield call, nodes[highest]


def outputs_of(output: object, inputs: Iterable[object]) -> list[torch.Tensor]:
    """An input that is passed on, such as a cache, may hold the tensors of every earlier block."""
    if type(output) is torch.Tensor:
        return [unwrapped(output)]
    return tensors_in([output], but_not_in=inputs)


def tensors_in(values: Iterable[object], but_not_in: Iterable[object] = ()) -> list[torch.Tensor]:
    """The tensors among the values, or in containers and objects of any kind, the nearest first."""
    tensors, queue, seen = [], list(values), set(map(id, but_not_in))
    for value in queue:
        if type(value) in _PLAIN:
            continue
        if isinstance(value, torch.Tensor):
            tensors.append(unwrapped(value))
        elif id(value) not in seen and not isinstance(value, _NOT_DATA):
            seen.add(id(value))
            if len(queue) < _MOST_OBJECTS:
                queue += gc.get_referents(value)
    return tensors


def stashed_on(module: nn.Module) -> list[object]:
    """The module's own attributes. Parameters, buffers and children are not among them."""
    attributes = vars(module)
    return [attributes[name] for name in attributes.keys() - _OF_EVERY_MODULE]


def entry_nodes(outputs: list[torch.Tensor], first_node: int) -> list[Node]:
    """The nodes by which backward enters the call that made `outputs`. Inputs passed on are not."""
    # Editing a view in place drops its node from the graph, but its base's node stays.
    return [
        node
        for tensor in (*outputs, *map(view_base, outputs))
        if tensor is not None and (node := tensor.grad_fn) and node_number(node) >= first_node
    ]
