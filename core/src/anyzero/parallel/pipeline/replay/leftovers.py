"""Notice a later stage that reads what a layer left outside the trail, with no gradient.

A hook's dict of statistics is fine as a log, but a loss that read it would get the last stage's
entries alone. Only a read tells the two apart. So in a checked forward, a stage notes each place
that its layers write to, and the later stages put a *tripwire* there until their forward ends.
"""

import operator
from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from anyzero.errors import AnyzeroError
from anyzero.parallel.pipeline.replay.effects import is_replayed_attribute
from anyzero.parallel.pipeline.replay.operations import is_ours, version_of
from anyzero.parallel.pipeline.replay.reach import (
    SEQUENCES,
    Holder,
    Path,
    Reach,
    name_of_place,
    parts_of,
)

_NOTHING: Any = object()
_END = "__end__"  # the label of a sequence's end
_LARGEST_ARRAY = 2**12


class Leftovers:
    """The places that one forward's layers write to, on this stage and on the earlier ones."""

    def __init__(self, reach: Reach, weights: Container[int], written: set[Path]) -> None:
        """`weights` has ids. `written` gains each place, and is kept between forwards."""
        self._reach, self._weights, self._written = reach, weights, written
        self._reads: list[AnyzeroError] = []

    @contextmanager
    def noting(self, given: list[Any], modules: Sequence[nn.Module]) -> Iterator[list[Path]]:
        """Around a layer's call. Afterwards the list has what it changed that no trail carries."""
        carried, attributes = set(map(id, given)), {id(vars(module)) for module in modules}
        holders = [
            holder for holder in self._reach.search(modules) if id(holder.item) not in carried
        ]
        states = {
            id(part): state
            for holder in holders
            for part in holder.parts.values()
            if id(part) not in carried
            and id(part) not in self._weights
            and (state := _state_of(part)) is not None
        }
        paths: list[Path] = []
        yield paths
        for holder in holders:
            paths += self._changes(holder, states, id(holder.item) in attributes)

    def set_tripwire(self, path: Path, layer: str, undoing: ExitStack) -> None:
        """At a place that an earlier stage's layer has written to."""
        holder, key = self._reach.follow(path)
        own = parts_of(holder).get(key, _NOTHING)
        if type(own) is _Tripwire:
            return
        error = AnyzeroError(
            f"{layer} leaves a value outside its output, in {name_of_place(path)}, and a later "
            "stage's forward reads it there, where it would find only that stage's values. Return "
            "the value, put it in a list that is passed as an argument, or set it as the module's "
            "attribute. If it is only for logging, read it after the batch."
        )
        tripwire = _Tripwire(own, error, self._reads)
        undoing.callback(_remove_tripwires, holder)
        if isinstance(holder, set):
            holder.add(tripwire)
        elif isinstance(holder, deque) or (isinstance(holder, list) and own is _NOTHING):
            holder.append(_Tripwire(_NOTHING, error, self._reads))
        elif isinstance(holder, dict | list):
            holder[key] = tripwire
        else:
            with suppress(AttributeError, TypeError):  # a tuple, or a frozen object
                setattr(holder, key, tripwire)

    def check(self) -> None:
        """Raise if a tripwire was read, since the reader may have swallowed its error."""
        if self._reads:
            raise self._reads[0]

    def _changes(self, holder: Holder, states: dict[int, Any], is_own: bool) -> Iterator[Path]:
        """`is_own` says that it has the attributes of one of the layer's modules."""
        for key, part in parts_of(holder.item).items():
            if holder.parts.get(key, _NOTHING) is part:
                if id(part) not in states or states[id(part)] == _state_of(part):
                    continue
            elif is_ours(part) or callable(part) or (is_own and is_replayed_attribute(part)):
                continue
            if isinstance(holder.item, SEQUENCES) and key not in holder.parts:
                yield (*holder.path, _END)
                return
            path = (*holder.path, self._reach.label(key, part))
            # An empty place that is filled only once is a cache, which each stage fills for itself.
            if path in self._written or holder.parts.get(key) is not None:
                yield path
            self._written.add(path)


class _Tripwire:
    """What stands for an earlier stage's value, and raises when it is read.

    A log may keep a running total there. So arithmetic and in-place changes go on with this rank's
    own value, and give another tripwire, unless a gradient is involved.
    """

    __slots__ = ("_error", "_reads", "own")

    def __init__(self, own: Any, error: AnyzeroError, reads: list[AnyzeroError]) -> None:
        self.own, self._error, self._reads = own, error, reads

    def trip(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._reads.append(self._error)
        raise self._error

    __bool__ = __float__ = __int__ = __index__ = __len__ = __iter__ = __array__ = __round__ = trip
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __abs__ = __neg__ = __mod__ = trip
    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        values = [*args, *(kwargs or {}).values()]
        values += [item for value in values if isinstance(value, list | tuple) for item in value]
        next(value for value in values if type(value) is cls).trip()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in ("append", "extend") and self.own is _NOTHING:
            self.own = []
        if self.own is _NOTHING or not (name in ("append", "extend") or name.endswith("_")):
            self.trip()
        return lambda *args, **kwargs: self.derive(
            lambda own, *args: getattr(own, name)(*args, **kwargs), *args
        )

    def derive(self, operation: Callable[..., Any], *others: Any) -> "_Tripwire":
        if any(isinstance(other, torch.Tensor) and other.requires_grad for other in others):
            self.trip()
        values = [value.own if type(value) is _Tripwire else value for value in (self, *others)]
        try:
            own = operation(*(0 if value is _NOTHING else value for value in values))
        except (ArithmeticError, LookupError, TypeError):
            self.trip()
        return _Tripwire(own, self._error, self._reads)


def _deriving(operation: Callable[..., Any], is_reflected: bool = False) -> Any:
    if is_reflected:
        return lambda tripwire, other: tripwire.derive(lambda a, b: operation(b, a), other)
    return lambda tripwire, *others: tripwire.derive(operation, *others)


for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(_Tripwire, f"__{_name}__", _deriving(getattr(operator, _name)))
    setattr(_Tripwire, f"__i{_name}__", _deriving(getattr(operator, f"i{_name}")))
    setattr(_Tripwire, f"__r{_name}__", _deriving(getattr(operator, _name), is_reflected=True))
for _name in ("getitem", "setitem"):
    setattr(_Tripwire, f"__{_name}__", _deriving(getattr(operator, _name)))


def _remove_tripwires(holder: Any) -> None:
    """Leave what this rank's own layers would have left."""
    entries = list(enumerate(holder) if isinstance(holder, SEQUENCES) else parts_of(holder).items())
    for key, part in reversed(entries):
        if type(part) is not _Tripwire:
            continue
        is_indexed = isinstance(holder, dict | list | deque)
        if isinstance(holder, set):
            holder.discard(part)
        elif part.own is _NOTHING:
            (operator.delitem if is_indexed else delattr)(holder, key)
        else:
            (operator.setitem if is_indexed else setattr)(holder, key, part.own)


def _state_of(value: Any) -> Any:
    """What differs once a tensor or a small array has been changed in place."""
    if type(value) is torch.Tensor:
        return version_of(value)
    return value.tobytes() if type(value) is np.ndarray and value.size <= _LARGEST_ARRAY else None
