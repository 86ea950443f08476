"""From a parameter to whatever keeps its weights: an engine's flat, or `zero.Init`."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch.utils.weak import WeakTensorKeyDictionary

if TYPE_CHECKING:
    from anyzero.zero.init.early import EarlyShard
    from anyzero.zero.model import ShardedModel
    from anyzero.zero.params.flat import Flat
    from anyzero.zero.plan.layout import Segment
    from anyzero.zero.transport import Transport


class ParamOwner(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> torch.Size: ...
    @property
    def transport(self) -> Transport: ...

    @property
    def key(self) -> tuple[int, str]:
        """It sorts alike on every rank."""

    @property
    def is_running(self) -> bool:
        """Whether the model's own code is running, which must find its parameters whole."""

    def gather_if_running(self) -> bool:
        """Make the parameter whole for as long as that code may need it."""

    @property
    def is_sharded(self) -> bool: ...

    def lend(self) -> None:
        """Give the parameter whole values of its own. Collective."""

    def take_back(self) -> bool:
        """Whether that ended the last loan, and so dropped the whole values."""

    def overwrite(self, values: torch.Tensor) -> None:
        """Give the parameter new values, which must be the same on every rank."""

    def exact_values(self) -> torch.Tensor:
        """A whole copy, of the master weights if there are any. Collective."""


class ShardedParam(NamedTuple):
    model: ShardedModel
    flat: Flat
    position: int

    @property
    def parameter(self) -> torch.nn.Parameter:
        return self.flat.parameters[self.position]

    @property
    def segment(self) -> Segment:
        return self.flat.layout.segments[self.position]

    @property
    def name(self) -> str:
        return self.segment.name

    @property
    def shape(self) -> torch.Size:
        return self.segment.shape

    @property
    def transport(self) -> Transport:
        return self.model.transport

    @property
    def key(self) -> tuple[int, str]:
        return self.model.serial_number, self.name

    @property
    def is_running(self) -> bool:
        return self.model.gatherer.is_running

    def gather_if_running(self) -> bool:
        return self.model.gather_if_running(self.flat)

    @property
    def is_sharded(self) -> bool:
        return not self.flat.resident

    def lend(self) -> None:
        self.model.gatherer.drop_idle()  # so that ranks stay alike if only some run the model
        self.flat.lend(self.position)

    def take_back(self) -> bool:
        self.flat.take_back(self.position)
        return self.position not in self.flat.borrowers

    def overwrite(self, values: torch.Tensor) -> None:
        self.flat.overwrite(self.position, values)

    def exact_values(self) -> torch.Tensor:
        self.flat.settle()
        return self.flat.assemble(self.flat.weights_of(self.position))


# Weak on both sides, and not an attribute, so it neither keeps a model alive nor gets pickled.
# The model's hooks hold the flats, so an entry lasts while they do, even once the engine is gone.
_places = WeakTensorKeyDictionary()
early_shards = WeakTensorKeyDictionary()


def register(model: ShardedModel) -> None:
    for flat in model.flats:
        for position, parameter in enumerate(flat.parameters):
            _places[parameter] = (weakref.ref(flat), position)


def unregister(model: ShardedModel) -> None:
    for flat in model.flats:
        for parameter in flat.parameters:
            del _places[parameter]


def sharded_param_of(parameter: torch.Tensor) -> ShardedParam | None:
    if (place := _places.get(parameter)) is None or (flat := place[0]()) is None:
        return None
    return ShardedParam(flat.model, flat, place[1])


def early_shard_of(parameter: torch.Tensor) -> EarlyShard | None:
    return early_shards.get(parameter)  # type: ignore[no-any-return]


def owner_of(parameter: torch.Tensor) -> ParamOwner | None:
    return sharded_param_of(parameter) or early_shard_of(parameter)


def shape_of(parameter: torch.Tensor) -> torch.Size:
    """The parameter's shape when it is whole."""
    return (owner_of(parameter) or parameter).shape
