"""A unit: the flats that are gathered together."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch.autograd.graph import get_gradient_edge

from anyzero.zero.params import placeholder
from anyzero.zero.params.flat import Flat


@dataclass(eq=False)
class Unit:
    flats: list[Flat]
    nested_with: set["Unit"] = field(default_factory=set, repr=False)
    """The units whose modules have run inside or around this one's."""
    backwards_due: set[object] = field(default_factory=set, repr=False)
    """The forward calls that backward has yet to enter."""
    is_in_forward: bool = False
    may_be_written: bool = False
    """Whether code that runs while it is shown may write through `.data`."""

    @cached_property
    def numel(self) -> int:
        return sum(flat.layout.size for flat in self.flats)

    @property
    def is_lent(self) -> bool:
        """If so, one rank may run its modules alone, which must not change later gathers."""
        return all(flat.is_lent for flat in self.flats)

    def fetch(self) -> None:
        for flat in self.flats:
            flat.fetch()

    def show(self) -> None:
        for flat in self.flats:
            flat.show()

    def hide(self) -> None:
        for flat in self.flats:
            flat.hide(self.may_be_written)

    def drop(self) -> None:
        for flat in self.flats:
            flat.drop(backward_is_due=bool(self.backwards_due))


@torch.inference_mode(False)
@torch.enable_grad()
def gradient_nodes(flat: Flat) -> list[object]:
    """Make the nodes that take the hidden parameters' gradients, while they have whole shapes.

    A custom autograd function notes its inputs' shapes before we hear of it. It would expect a
    hidden parameter's gradient to be empty, unless that parameter already has its node. Keep them.
    """
    nodes: list[object] = []
    for parameter, segment in zip(flat.parameters, flat.layout.segments, strict=True):
        if parameter.requires_grad:
            empty = parameter.new_empty(0)
            placeholder.show(parameter, parameter.new_empty(()).expand(segment.shape))
            nodes.append(get_gradient_edge(parameter).node)
            placeholder.hide(parameter, empty)
    return nodes
