"""`optimizer.state`, for an optimizer whose state an engine keeps. None of it is collective."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary, ref

import torch

from anyzero._torch_private import is_viewed, without_subclass_dispatch
from anyzero.errors import AnyzeroError, warn
from anyzero.optim._torch_private import tensors_in
from anyzero.optim.rules.base import Rule
from anyzero.optim.shards import ParamShard
from anyzero.zero.params.boxes import Boxes
from anyzero.zero.params.local_slice import LocalSlice
from anyzero.zero.params.torch_calls import name_of
from anyzero.zero.sharded_param import sharded_param_of
from anyzero.zero.transport import as_bytes

Notes = dict[torch.Tensor, dict[str, Any]]
"""What a script keeps in each parameter's state, under keys that the optimizer does not use."""

note_checks: list[Callable[[Any], None]] = []
"""Each may refuse the key of a new note, by raising."""

_ABOUT_THE_TENSOR = frozenset(
    "shape size ndim dim numel nelement __len__ dtype device layout element_size itemsize nbytes "
    "stride storage_offset data_ptr untyped_storage requires_grad grad grad_fn __setitem__ "
    "data=".split()
)
_USE = "safe_get_full_optimizer_state and safe_set_full_optimizer_state from anyzero.utils"
_PARTIAL = (
    "This rank has only a part of the optimizer's state, and the rest reads as NaN. For whole "
    f"values, call {_USE} on every rank."
)
_NOT_SAVED = (
    "This rank has only a part of the optimizer's state, so a pickle of the optimizer or of its "
    "state_dict leaves that state out. Use engine.save_checkpoint."
)
_NOT_LOADED = (
    "The optimizer's load_state_dict was given no state for some parameters, as when it was "
    "saved under an engine, so those keep the state that they had. To resume, use "
    "engine.load_checkpoint. To reset the state, call optimizer.state.clear()."
)


class PartialTensor(torch.Tensor):
    """State of its parameter's shape, with NaN where other ranks have the values.

    What is done to each element by itself is right. Any other use draws a warning.
    """

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        is_in_place = name.endswith("_") and not name.endswith("__")
        targets = args[0] if args and (is_in_place or name in ("__setitem__", "data=")) else None
        if any(not isinstance(t, cls) for t in tensors_in([targets, kwargs.get("out")])):
            raise AnyzeroError(
                "This rank has only a part of the optimizer's state, so it cannot be written into "
                f"another tensor. Use {_USE}."
            )
        with without_subclass_dispatch():
            result = func(*args, **kwargs)
            if is_in_place or name in _ABOUT_THE_TENSOR or name.startswith("is_"):
                return result
            given = [t for t in tensors_in([args, list(kwargs.values())]) if isinstance(t, cls)]
            is_alike = isinstance(result, torch.Tensor) and any(
                result.shape == t.shape or result.untyped_storage() is t.untyped_storage()
                for t in given
            )
            if not is_alike:
                warn(_PARTIAL)
                return result
            return result.as_subclass(cls)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        warn(_PARTIAL)
        return _plain(self).__reduce_ex__(protocol)


@dataclass
class _Copy:
    """A tensor that the script was given, and this rank's part of it when it was last settled."""

    whole: torch.Tensor
    settled: torch.Tensor
    given: torch.Tensor | None = None
    """The script's alias of `whole`. It is kept, or an assignment to its `.data` would be lost."""

    @torch.inference_mode(False)
    @torch.no_grad()
    def take_assignment(self) -> torch.Size | None:
        """Take in the values that `given` has been assigned. If they do not fit, give the shape."""
        given, whole = self.given, self.whole
        with without_subclass_dispatch():
            if given is None or _place_of(given) == _place_of(whole):
                return None
            if given.shape != whole.shape:
                return given.shape
            whole.copy_(given.clone())  # which may be another view of it
            given.data = whole
        return None

    def is_in_use(self) -> bool:
        """Whether the script still has it, or has left it with a shape that it may yet mend."""
        if self.take_assignment() is not None:
            return True
        if self.given is not None:
            weak, self.given = ref(self.given), None
            self.given = weak()
        return is_viewed(self.whole)


class _Entries:
    """Each parameter's entries, as a rule keeps them, with copies of those that are tensors.

    A rule's tensors may be slices, or in a file. The script gets a copy of the parameter's shape,
    and may write to it by any route, so it is compared by value for as long as the script has it.
    """

    def __init__(self, rule: Rule, notes: Notes) -> None:
        self._rule, self._notes = rule, notes
        self._copies: dict[tuple[int, str], _Copy] = {}
        self._params: dict[int, ParamShard] = {}

    def keys_of(self, param: ParamShard) -> list[str]:
        return [*self._rule.entries(param), *self._notes.get(param.parameter, ())]

    def is_whole(self, param: ParamShard) -> bool:
        """Whether this rank has the state for all of its box, or for the unsplit parameter."""
        return self._rule.span_of(param) == slice(0, self._rule.shape_of_state(param).numel())

    def is_unsplit(self, param: ParamShard) -> bool:
        """Whether this rank has all of the state that the unsplit model would have."""
        boxes = _boxes_of(param)
        is_a_box = boxes is not None and not self._rule.keeps_unsplit_state
        return self.is_whole(param) and not is_a_box

    @torch.inference_mode(False)
    def get(self, param: ParamShard, key: str) -> Any:
        if key in self._notes.get(param.parameter, ()):
            return self._notes[param.parameter][key]
        value, is_whole = self._rule.entries(param)[key], self.is_whole(param)
        if not isinstance(value, LocalSlice):
            span = self._rule.span_of(param)
            is_elsewhere = span.start == span.stop and key != "step"
            is_blank = is_elsewhere and isinstance(value, torch.Tensor) and not is_whole
            return value.as_subclass(PartialTensor) if is_blank else value
        for place in [place for place, each in self._copies.items() if not each.is_in_use()]:
            self._take_back(place)
        if (param.index, key) not in self._copies:
            own, filler = value.read(), torch.nan if value.dtype.is_floating_point else 0
            whole = own.new_full(self._rule.shape_of_state(param), filler)
            whole.view(-1)[value.span].copy_(own)
            self._copies[param.index, key] = _Copy(whole, own.clone())
            self._params[param.index] = param
        held = self._copies[param.index, key]
        if held.given is None:
            held.given = held.whole.detach() if is_whole else held.whole.as_subclass(PartialTensor)
        return held.given

    @torch.inference_mode(False)
    def set(self, param: ParamShard, key: str, value: Any) -> None:
        present = self._rule.entries(param)
        if key not in present and key not in self._rule.keys_of(param):
            for check in note_checks:
                check(key)
            self._notes.setdefault(param.parameter, {})[key] = value
            return
        is_shaped = isinstance(present.get(key), LocalSlice) or self._rule.keys_of(param).get(key)
        shape = self._rule.shape_of_state(param)
        if is_shaped and isinstance(value, torch.Tensor) and value.shape != shape:
            if not ((boxes := _boxes_of(param)) and value.shape == boxes.split.shape):
                raise self._wrong_shape(param, key, value.shape)
            value = boxes.own(value.detach())
        if isinstance(value, PartialTensor) and is_shaped:
            own = _plain(value).reshape(-1)[self._rule.span_of(param)]
            if own.isnan().any():
                raise AnyzeroError(
                    f"The new {key} of {param.segment.name} is made from values that only other "
                    f"ranks have. Use {_USE}."
                )
        self._copies.pop((param.index, key), None)
        self._rule.set_entry(param, key, _plain(value))

    def drop(self, param: ParamShard, key: str) -> None:
        if key in self._notes.get(param.parameter, ()):
            del self._notes[param.parameter][key]
        elif key in self._rule.entries(param):
            self._copies.pop((param.index, key), None)
            self._rule.drop_entry(param, key)
        else:
            raise KeyError(key)

    def settle(self, param: ParamShard | None) -> None:
        for place in list(self._copies):
            if param is None or place[0] == param.index:
                self._take_back(place)

    @torch.no_grad()
    def _take_back(self, place: tuple[int, str]) -> None:
        """Keep what the script has written to a copy. If it has written nothing, refresh that."""
        index, key = place
        held, local = self._copies.pop(place), self._rule.entries(self._params[index]).get(key)
        if not isinstance(local, LocalSlice):
            return
        misfit = held.take_assignment()
        _reconcile(held, local)
        if misfit is not None:
            raise self._wrong_shape(self._params[index], key, misfit)
        if held.is_in_use():
            self._copies[place] = held

    def _wrong_shape(self, param: ParamShard, key: str, shape: torch.Size) -> AnyzeroError:
        return AnyzeroError(
            f"{param.segment.name} has the shape {tuple(self._rule.shape_of_state(param))}, so its "
            f"{key} cannot be of shape {tuple(shape)}. At stage 3, take the shape from ds_shape, "
            "or from the state that it replaces."
        )


_dict: Any = dict  # mypy takes a dict for a MutableMapping, and so could not order the two


class _DictInName(MutableMapping[Any, Any], _dict):  # type: ignore[misc]
    """A mapping that passes for a dict, since torch and scripts test for one."""

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def clear(self) -> None:
        for key in list(self):
            del self[key]


class ParamState(_DictInName):
    """One parameter's state, as `optimizer.state[parameter]` gives it."""

    def __init__(self, entries: _Entries, param: ParamShard) -> None:
        self._entries, self._param = entries, param
        self._detached: dict[str, Any] | None = None

    def detach(self) -> None:
        """Keep the values as they are, since they are about to stop being the parameter's."""
        self._detached = self.copy()

    def copy(self) -> dict[str, Any]:
        return dict(self.items())

    def for_saving(self) -> OrderedDict[str, Any]:
        """What a file is to hold: a kind of dict that `torch.load` takes with `weights_only`."""
        if self._entries.is_unsplit(self._param):
            return OrderedDict(self.items())
        warn(_NOT_SAVED)
        return OrderedDict()

    def __getitem__(self, key: str) -> Any:
        if self._detached is not None:
            return self._detached[key]
        return self._entries.get(self._param, key)

    def __setitem__(self, key: str, value: Any) -> None:
        if self._detached is not None:
            self._detached[key] = value
        else:
            self._entries.set(self._param, key, value)

    def __delitem__(self, key: str) -> None:
        if self._detached is not None:
            del self._detached[key]
        else:
            self._entries.drop(self._param, key)

    def __iter__(self) -> Iterator[str]:
        if self._detached is not None:
            return iter(self._detached)
        return iter(self._entries.keys_of(self._param))

    def __contains__(self, key: object) -> bool:
        return any(key == own for own in self)

    def __repr__(self) -> str:
        return f"<the optimizer state of {self._param.segment.name}: {', '.join(self)}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return {key: copy.deepcopy(value, memo) for key, value in self.items()}

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.for_saving().__reduce_ex__(protocol)


class StateView(_DictInName):
    """What `optimizer.state` is. As in torch, it gives an empty state for a key that it lacks."""

    def __init__(self, rule: Rule, params: Mapping[torch.Tensor, ParamShard], notes: Notes) -> None:
        self.rule, self.params, self._entries = rule, params, _Entries(rule, notes)
        self._stand_ins = set(rule.stand_ins)
        self._given = WeakValueDictionary[int, ParamState]()
        self.redirect: Callable[[ParamShard], dict[str, Any]] | None = None
        """While one of the optimizer's own methods runs, where it finds a parameter's state."""

    def settle(self, param: ParamShard | None = None) -> None:
        """Bring the rule, and the tensors that the script holds, up to date with each other."""
        self._entries.settle(param)

    def replace(self, state: Mapping[Any, Any]) -> None:
        """Make these all of the entries. They may be this view's own."""
        given = dict(state.items())
        for key in [key for key in self if key not in given]:
            del self[key]
        self.update(given)

    def fill_in(self, loaded: dict[Any, Any]) -> None:
        """Where a loaded state has nothing for a parameter, give it the state that it has here."""
        lacking = [p for p in self.params if p in self and not loaded.get(p)]
        loaded.update({parameter: self[parameter] for parameter in lacking})
        if lacking:
            warn(_NOT_LOADED)

    def __getitem__(self, key: Any) -> Any:
        if (param := self.params.get(key)) is None:
            return self.rule.store[key]
        if self.redirect:
            return self.redirect(param)
        return self._given.setdefault(param.index, ParamState(self._entries, param))

    def __setitem__(self, key: Any, value: Any) -> None:
        if (param := self.params.get(key)) is None:
            self.rule.store[key] = value
        elif value is not self[key]:
            value = dict(value)
            self._forget(param)
            self[key].update(value)

    def __delitem__(self, key: Any) -> None:
        if (param := self.params.get(key)) is None:
            del self.rule.store[key]
        else:
            self._forget(param)

    def __contains__(self, key: Any) -> bool:
        if (param := self.params.get(key)) is None:
            return key in self.rule.store
        return bool(self._entries.keys_of(param))

    def __iter__(self) -> Iterator[Any]:
        others = [key for key in self.rule.store if key not in self._stand_ins]
        return iter([*filter(self.__contains__, self.params), *others])

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 - this is `get`

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: Any, *default: Any) -> Any:
        return super().pop(key) if key in self else {}.pop(key, *default)

    def copy(self) -> defaultdict[Any, Any]:
        return defaultdict(dict, self.items())

    def __repr__(self) -> str:
        return f"<the optimizer state of {len(self)} parameters>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.copy().__reduce_ex__(protocol)

    def _forget(self, param: ParamShard) -> None:
        if (given := self._given.pop(param.index, None)) is not None:
            given.detach()
        for key in self._entries.keys_of(param):
            self._entries.drop(param, key)


def _reconcile(held: _Copy, local: LocalSlice) -> None:
    own = held.whole.view(-1)[local.span]
    if torch.equal(as_bytes(own), as_bytes(held.settled)):
        own.copy_(local.read())
    else:
        local.write(local.span.start, own)
    held.settled.copy_(own)


def _place_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _boxes_of(param: ParamShard) -> Boxes | None:
    owner = sharded_param_of(param.parameter)
    return owner.boxes if owner else None


def _plain(value: Any) -> Any:
    with without_subclass_dispatch():
        return value.as_subclass(torch.Tensor) if isinstance(value, PartialTensor) else value
