"""From a parameter to whatever keeps its weights: an engine's flat, or `zero.Init`."""

import weakref
from collections.abc import Callable
from typing import Protocol

import torch

from anyzero.mesh.mesh import RankGroup
from anyzero.zero.transport import Transport


class ParamOwner(Protocol):
    """What keeps one parameter's weights, and can make them whole."""

    @property
    def name(self) -> str: ...

    @property
    def key(self) -> tuple[int, str]:
        """What owners are sorted by. The order is the same on every rank."""

    @property
    def shape(self) -> torch.Size:
        """The parameter's shape when it is whole."""

    @property
    def transport(self) -> Transport: ...

    @property
    def copies(self) -> RankGroup:
        """The ranks on which the whole parameter has the same values."""

    @property
    def is_sharded(self) -> bool: ...

    @property
    def is_running(self) -> bool:
        """Whether the model's own code is running, which must find its parameters whole."""

    def unshard_if_running(self) -> bool:
        """Make the parameter whole for as long as that code may need it, and say if it is."""

    def summon(self) -> None:
        """Give the parameter whole values of its own, until it is dismissed. Collective."""

    def dismiss(self) -> bool:
        """Undo one `summon`. Say whether that was the last, and has dropped changed values."""

    def note_alias(self, alias: torch.Tensor) -> None:
        """The whole parameter's `.data` has been taken, and may be written to."""

    def overwrite(self, values: torch.Tensor) -> None:
        """Give the parameter new values, which must be the same on all of its copies."""

    def exact_values(self) -> torch.Tensor:
        """A whole copy, of the master weights if there are any. Collective."""

    def move_into(self, whole: torch.Tensor) -> None:
        """Write those values into a new flat, which owns the parameter from now on. Collective."""

    def values_alone(self) -> torch.Tensor | None:
        """A whole copy in host memory, if this rank can get one whatever the others are doing."""

    @property
    def shard_device(self) -> torch.device:
        """Where this rank keeps its part of the weights. A file counts as the host."""

    def move_shard(self, device: torch.device) -> None:
        """Move that part to host memory, or back to where it was. Collective."""


class _Entry(weakref.ref[torch.Tensor]):
    """A parameter's place in `_entries`, which it leaves as the parameter dies."""

    __slots__ = ("find", "key")
    find: Callable[[], ParamOwner | None]
    key: int


# By id. An attribute of the parameter would be pickled with it, and torch's weak dictionary is
# slow enough to tax every use of `.grad` and `.data`.
_entries: dict[int, _Entry] = {}


def register(parameter: torch.Tensor, find: Callable[[], ParamOwner | None]) -> None:
    """`find` must not keep the parameter alive. It gives `None` once the owner is gone."""
    entry = _entries[id(parameter)] = _Entry(parameter, _forget)
    entry.key, entry.find = id(parameter), find


def unregister(parameter: torch.Tensor) -> None:
    del _entries[id(parameter)]


def owner_of(parameter: torch.Tensor) -> ParamOwner | None:
    entry = _entries.get(id(parameter))
    return entry.find() if entry else None


def shape_of(parameter: torch.Tensor) -> torch.Size:
    """The parameter's shape when it is whole."""
    return (owner_of(parameter) or parameter).shape


def _forget(entry: _Entry) -> None:
    _entries.pop(entry.key, None)
