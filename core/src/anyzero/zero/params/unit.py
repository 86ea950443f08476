"""A unit: the flats that are unsharded and resharded together."""

from collections.abc import Collection
from enum import Enum, auto
from operator import attrgetter

import torch
from torch.autograd.graph import get_gradient_edge

from anyzero._torch_private import COUNTS_STORAGE_USERS
from anyzero.zero.params import placeholder
from anyzero.zero.params.flat import Flat
from anyzero.zero.plan.residency import nominal_bytes

_is_summoned = attrgetter("is_summoned")


class UnitState(Enum):
    """How much of a unit is on this rank, and whether its parameters can be used."""

    SHARDED = auto()
    """The rank has only its partitions, and the parameters are placeholders."""
    GATHERED = auto()
    """The whole weights have been asked for, and may be here. The parameters are placeholders."""
    UNSHARDED = auto()
    """The parameters view the whole weights."""


class Unit:
    """The flats of one block of the model, and what is known of their use.

    Others may read its attributes, but only its own methods change them.

        SHARDED --start_gather--> GATHERED --unshard--> UNSHARDED
        SHARDED <------free------ GATHERED <--reshard-- UNSHARDED

    `unshard` first gathers whatever has not been gathered, so it may also follow SHARDED.
    """

    def __init__(self, flats: list[Flat]) -> None:
        self.flats = flats
        self.state = UnitState.SHARDED
        self.numel = sum(flat.plan.nominal_size for flat in flats)
        self.nbytes = nominal_bytes(flat.plan for flat in flats)
        self.order = flats[0].order
        self.is_in_forward = False
        self.is_held = False
        """Whether its parameters stay whole until `generate` returns."""
        self.nested_with: set[Unit] = set()
        """The units whose modules have run inside or around this one's."""
        self._backwards_due: set[object] = set()
        self._views_when_held = 0

    @property
    def is_summoned(self) -> bool:
        """Whether `GatheredParameters` has made all of its parameters whole.

        One rank may then run its modules alone, so that must not change which gathers come later.
        """
        return all(map(_is_summoned, self.flats))

    def start_gather(self) -> None:
        if self.state is UnitState.SHARDED:
            self.state = UnitState.GATHERED
        for flat in self.flats:
            flat.start_gather()

    def unshard(self) -> None:
        self.state = UnitState.UNSHARDED  # first, so that it is resharded even if a flat raises
        for flat in self.flats:
            flat.unshard()

    def reshard(self) -> None:
        for flat in self.flats:
            flat.reshard()
        self.state = UnitState.GATHERED

    def free(self) -> None:
        for flat in self.flats:
            flat.free(backward_is_due=bool(self._backwards_due))
        self.state = UnitState.SHARDED

    def hold(self) -> None:
        """Make it whole until `let_go`. Meanwhile calls that make no graph are not followed."""
        if not (self.is_summoned or self.state is UnitState.UNSHARDED):
            self.unshard()
        self.is_held, self._views_when_held = True, self._count_views()

    def let_go(self) -> None:
        has_new_views = self._count_views() > self._views_when_held or not COUNTS_STORAGE_USERS
        if self.is_held and has_new_views and self._backwards_due:
            self.protect_views()  # which `free` would take for autograd's
        self.is_held = False

    def enter_forward(self, callers: Collection["Unit"]) -> None:
        """One of its modules has been called, from inside those of `callers`."""
        self.is_in_forward = True
        self.nested_with.update(callers)
        for caller in callers:
            caller.nested_with.add(self)

    def leave_forward(self) -> None:
        self.is_in_forward = False

    def expect_backward(self, call: object) -> None:
        """Backward has yet to enter that forward call, so autograd may be viewing the weights."""
        self._backwards_due.add(call)

    def forget_backward(self, call: object) -> None:
        self._backwards_due.discard(call)

    def drop_flats(self) -> None:
        """Its flats have been replaced. An old graph may keep the unit, but not their memory."""
        self.flats = []

    def protect_views(self) -> None:
        """Views of its weights may be read at any time, so they must outlast `free`."""
        for flat in self.flats:
            flat.whole.protect_views()

    def _count_views(self) -> int:
        return sum(flat.whole.outside_views for flat in self.flats)


@torch.inference_mode(False)
@torch.enable_grad()
def gradient_nodes(flat: Flat) -> list[object]:
    """Make the nodes that take the placeholders' gradients, while those have whole shapes.

    A custom autograd function notes its inputs' shapes before we hear of it. It would expect a
    placeholder's gradient to be empty, unless that parameter already has its node. Keep them.
    """
    nodes: list[object] = []
    for parameter, segment in zip(flat.parameters, flat.layout.segments, strict=True):
        if parameter.requires_grad:
            empty = parameter.new_empty(0)
            placeholder.set_values(parameter, parameter.new_empty(()).expand(segment.shape))
            nodes.append(get_gradient_edge(parameter).node)
            placeholder.make_placeholder(parameter, empty)
    return nodes
