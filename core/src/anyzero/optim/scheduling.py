"""Advance a scheduler after a step, without waiting to hear whether that step was applied.

The scheduler steps at once, as it would if the step were known to be good, and is put back if it
was not. Until then, whoever looks at the scheduler or at the rates settles the outcome first.
"""

import copy
import dis
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from anyzero._torch_private import calling_frame
from anyzero.optim.outcome import Outcome, PendingOutcome

_KNOWN_MODULES = ("torch.optim.lr_scheduler", "anyzero.optim.schedules")
_PENDING = "_anyzero_pending"
_WAYS_TO_THE_GROUPS = frozenset({"param_groups", "__dict__", "__reduce_ex__"})
_SIDE_EFFECTS = frozenset({"STORE_GLOBAL", "STORE_DEREF", "IMPORT_NAME"})


def advance(
    scheduler: Any,
    optimizers: Sequence[Optimizer],
    pending: PendingOutcome,
    options: Mapping[str, Any],
) -> None:
    """Step the scheduler if the step was applied. The optimizers are those that share groups."""
    if pending.is_settled or not _can_be_put_back(scheduler, optimizers):
        if pending.settle().applied:
            scheduler.step(**options)
        return
    schedulers = list(_with_children(scheduler))
    records: list[Any] = [*map(vars, schedulers), *optimizers[0].param_groups]
    put_back = partial(_put_back_unless_applied, [_Snapshot(record) for record in records])
    try:
        scheduler.step(**options)
    except Exception:
        pending.then(put_back)
        if pending.settle().applied:
            raise
        return  # a skipped step does not use up the schedule
    watched = [*schedulers, *optimizers]
    pending.then(put_back)
    pending.then(partial(_stop_watching, watched))
    for each in watched:
        _watch(each, pending)


class _Snapshot:
    """What a scheduler's attributes or a group's settings were, with the contents of any lists."""

    def __init__(self, record: dict[str, Any]) -> None:
        self._record, self._values = record, dict(record)
        lists = (v for key, v in record.items() if type(v) is list and key != "params")
        self._lists = [(each, copy.copy(each)) for each in lists]

    def restore(self) -> None:
        self._record.update(self._values)
        for key in self._record.keys() - self._values.keys():
            del self._record[key]
        for each, contents in self._lists:
            each[:] = contents


def _put_back_unless_applied(snapshots: list[_Snapshot], outcome: Outcome) -> None:
    if not outcome.applied:
        for snapshot in snapshots:
            snapshot.restore()


# ---- Whether it is safe --------------------------------------------------------------------------


def _can_be_put_back(scheduler: Any, optimizers: Sequence[Optimizer]) -> bool:
    """Whether its step changes only what a snapshot holds, and every reader can be noticed."""
    for each in _with_children(scheduler):
        if not type(each).__module__.startswith(_KNOWN_MODULES) or "step" in vars(each):
            return False
        if each.optimizer not in optimizers or not all(map(_is_inert, vars(each).values())):
            return False
    if _references_to_groups(optimizers) != _unshared(len(optimizers)):
        return False  # the script has kept a group, and could read its rate unnoticed
    groups = optimizers[0].param_groups
    return all(_is_inert(v) for group in groups for key, v in group.items() if key != "params")


def _with_children(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for value in getattr(scheduler, "__dict__", {}).values():
        if isinstance(value, list | tuple):
            for child in (member for member in value if isinstance(member, LRScheduler)):
                yield from _with_children(child)


def _is_inert(value: Any) -> bool:
    """A tensor is written in place, and a function of the script's may keep a count."""
    if isinstance(value, list | tuple):
        return all(map(_is_inert, value))
    return _is_pure(value) if callable(value) else not isinstance(value, torch.Tensor)


def _is_pure(value: Any, depth: int = 4) -> bool:
    """Whether it is a constant, or a function that can reach nothing but such things."""
    if value is None or value is math or isinstance(value, int | float | str):
        return True
    if inspect.isbuiltin(value):
        return value.__self__ is math
    if isinstance(value, tuple):
        parts = list(value)
    elif isinstance(value, partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, FunctionType) and _only_computes(value.__code__):
        try:
            names = inspect.getclosurevars(value)
        except ValueError:  # it names a variable that has no value yet
            return False
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        parts = [*names.nonlocals.values(), *names.globals.values(), *defaults]
    else:
        return False
    return depth > 0 and all(_is_pure(part, depth - 1) for part in parts)


@cache
def _only_computes(code: CodeType) -> bool:
    has_inner = any(isinstance(constant, CodeType) for constant in code.co_consts)
    return not has_inner and _SIDE_EFFECTS.isdisjoint(i.opname for i in dis.get_instructions(code))


def _references_to_groups(holders: Sequence[Any]) -> tuple[int, set[int]]:
    """How many there are to the list of groups, and to each group."""
    groups = holders[0].param_groups
    return sys.getrefcount(groups), set(map(sys.getrefcount, groups))


@cache
def _unshared(holders: int) -> tuple[int, set[int]]:
    """The counts of groups that only that many optimizers have, in this version of Python."""
    return _references_to_groups(_sharing([{}], holders))


def _sharing(groups: list[dict[str, Any]], holders: int) -> list[SimpleNamespace]:
    return [SimpleNamespace(param_groups=groups) for _ in range(holders)]


# ---- Noticing a reader ---------------------------------------------------------------------------


def _watch(watched: Any, pending: PendingOutcome) -> None:
    vars(watched)[_PENDING] = pending
    kind: type = type(watched)
    watched.__class__ = _watching_class(kind)
    if pending.is_settled:  # by another thread
        _unwatch(watched)


def _stop_watching(watched: list[Any], outcome: Outcome) -> None:
    for each in watched:
        _unwatch(each)


def _unwatch(watched: Any) -> None:
    if original := vars(type(watched)).get("_unwatched_class"):
        object.__setattr__(watched, "__class__", original)
    vars(watched).pop(_PENDING, None)


@cache
def _watching_class(original: type) -> type:
    """A subclass whose objects settle the outcome when they are used, and so leave it again."""
    is_optimizer = issubclass(original, Optimizer)

    def notice(watched: Any, name: str) -> None:
        if is_optimizer and (name not in _WAYS_TO_THE_GROUPS or _wants_only_parameters()):
            return
        if pending := object.__getattribute__(watched, "__dict__").get(_PENDING):
            pending.settle()
        _unwatch(watched)

    def get(watched: Any, name: str) -> Any:
        notice(watched, name)
        return object.__getattribute__(watched, name)

    def assign(watched: Any, name: str, value: Any) -> None:
        notice(watched, name)
        object.__setattr__(watched, name, value)

    members: dict[str, Callable[..., Any] | str | type] = {
        "__getattribute__": get,
        "__setattr__": assign,
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "_unwatched_class": original,
    }
    return type(original.__name__, (original,), members)


def _wants_only_parameters() -> bool:
    """Forward, backward and `zero_grad` go through the groups, but never read a rate."""
    caller = calling_frame(outside=__name__)
    module = caller.f_globals.get("__name__", "")
    is_zero_grad = (module, caller.f_code.co_name) == ("torch.optim.optimizer", "zero_grad")
    return is_zero_grad or module.startswith("anyzero.zero.")
