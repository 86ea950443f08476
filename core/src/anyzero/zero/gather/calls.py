"""A module's call in forward, and where a backward will first meet the nodes that it made."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torch.autograd.graph import Node

from anyzero._torch_private import node_number
from anyzero.zero.params.unit import Unit

_LEAVES = 1 << 63  # the nodes that accumulate gradients have numbers above it


@dataclass(eq=False)
class Call:
    """Autograd's hooks keep it alive, so it holds only the numbers of nodes, and never a node."""

    units: list[Unit]
    """Those that the module needs and that no caller was already holding."""
    held: set[Unit]
    """Those, and its callers'."""
    kept: set[Unit]
    """Those read from outside their modules. All the calls of one forward share the set."""
    first_node: int
    last_node: int = -1
    hooked: set[int] = field(default_factory=set)
    """The nodes that tell us when backward comes to them."""

    @property
    def has_tail(self) -> bool:
        """Whether it made nodes that backward would run before any that is hooked."""
        return self.last_node >= self.first_node and self.last_node not in self.hooked


def ways_in(root: Node, calls: Iterable[Call]) -> Iterator[tuple[Call, Node]]:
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
