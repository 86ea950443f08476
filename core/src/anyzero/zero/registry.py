"""From a parameter to the place where an engine keeps it."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.utils.weak import WeakTensorKeyDictionary

if TYPE_CHECKING:
    from anyzero.zero.flat import Flat
    from anyzero.zero.layout import Segment
    from anyzero.zero.sharded_model import ShardedModel


class Placement(NamedTuple):
    model: ShardedModel
    flat: Flat
    position: int

    @property
    def parameter(self) -> torch.nn.Parameter:
        return self.flat.parameters[self.position]

    @property
    def segment(self) -> Segment:
        return self.flat.layout.segments[self.position]


# Weak on both sides, and not an attribute, so it neither keeps a model alive nor gets pickled.
# The model's hooks hold the flats, so an entry lasts while they do, even once the engine is gone.
_places = WeakTensorKeyDictionary()


def register(model: ShardedModel) -> None:
    for flat in model.flats:
        flat.model = model
        for position, parameter in enumerate(flat.parameters):
            _places[parameter] = (weakref.ref(flat), position)


def unregister(model: ShardedModel) -> None:
    for flat in model.flats:
        for parameter in flat.parameters:
            del _places[parameter]


def placement_of(parameter: torch.Tensor) -> Placement | None:
    if (place := _places.get(parameter)) is None or (flat := place[0]()) is None:
        return None
    return Placement(flat.model, flat, place[1])
