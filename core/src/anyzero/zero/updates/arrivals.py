"""Wait for a resident flat's new weights when they are first used, and no sooner.

A module waits for its flats as it is called. Any other use is noticed by the parameter, whose class
is `_Arriving` until its weights have come.
"""

import atexit
import copy
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from types import MethodType
from typing import Any, NamedTuple
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import nn

from anyzero._torch_private import (
    CALL,
    calling_frame,
    compile_callees_only,
    never_compiled,
    outside_transforms,
    without_subclass_dispatch,
)
from anyzero.hal.accelerator import Accelerator
from anyzero.hal.collectives import Handle
from anyzero.zero.params.torch_calls import name_of
from anyzero.zero.updates._torch_private import before_compiling

_NOT_THE_VALUES = frozenset(
    "dtype device layout shape size ndim dim numel nelement element_size is_floating_point "
    "is_complex is_cpu is_cuda is_meta is_sparse is_leaf grad grad_fn requires_grad "
    "requires_grad_ __hash__ _version".split()
)

_all = WeakSet["Arrivals"]()
_by_parameter = WeakValueDictionary[int, "Arrivals"]()


class Arrivals:
    """The new weights that are on their way to a model's flats, which it knows by their indices.

    The model keeps it, even once the engine is gone, so it holds nothing but the parameters.
    """

    def __init__(self, flats: Sequence[Sequence[nn.Parameter]], accelerator: Accelerator) -> None:
        self._flats, self._accelerator = flats, accelerator
        self._flat_of = {id(p): index for index, flat in enumerate(flats) for p in flat}
        self._handles: dict[int, Handle] = {}
        self._lock = threading.RLock()
        self._stream: Any = None
        self.is_trusted = True
        """False for good, once the weights may be used in a way that would go unnoticed."""
        self.calls: dict[FirstUse, bool] = {}
        """The modules that have run since the last step, in order, and whether each trained."""
        _prepare_process()
        _all.add(self)
        _by_parameter.update(dict.fromkeys(self._flat_of, self))

    @property
    def is_waiting(self) -> bool:
        return bool(self._handles)

    def expect(self, index: int, handle: Handle) -> Handle:
        """Leave it to the flat's first use to wait for the handle. Return what waits sooner."""
        self._handles[index] = handle
        for parameter in self._flats[index]:
            parameter.__class__ = _Arriving
        return _Arrival(self, index)

    def note_step(self) -> None:
        self._check_stream()
        self.calls.clear()
        before_compiling(_stand_aside)

    def note_call(self, module: "FirstUse", flats: Sequence[int]) -> None:
        self._check_stream()
        self.calls[module] = torch.is_grad_enabled() or self.calls.get(module, False)
        for index in flats:
            self.wait(index)

    def note_use(self, parameter: torch.Tensor) -> None:
        self._check_stream()
        if (index := self._flat_of.get(id(parameter))) is not None:
            self.wait(index)

    def wait(self, index: int) -> None:
        if index not in self._handles:
            return
        with self._lock:
            if (handle := self._handles.get(index)) is None:
                return
            accelerator, stream = self._accelerator, self._stream
            with outside_transforms(), torch.inference_mode(False), torch.no_grad():
                with accelerator.stream(stream):
                    handle.wait()
                if (current := accelerator.current_stream()) != stream:
                    current.wait_stream(stream)
            for parameter in self._flats[index]:
                _make_ordinary(parameter)
            self._handles.pop(index, None)

    def wait_for_all(self) -> None:
        for index in list(self._handles):
            self.wait(index)

    def distrust(self) -> None:
        self.is_trusted = False
        self.wait_for_all()

    def _check_stream(self) -> None:
        """Work on a second stream may be a graph's capture, whose replays call no Python."""
        current = self._accelerator.current_stream()
        if self._stream is None:
            self._stream = current
        elif current != self._stream:
            self.distrust()


class _Arrival(NamedTuple):
    """The handle of one flat's new weights."""

    arrivals: Arrivals
    flat: int

    def wait(self) -> None:
        self.arrivals.wait(self.flat)


class FirstUse:
    """What stands in for one module's call, outside its hooks, to wait for its `flats` first."""

    def __init__(self, module: nn.Module, flats: Sequence[int], arrivals: Arrivals) -> None:
        self.flats, self._module, self._arrivals = flats, module, arrivals
        self._replaced = vars(module).get(CALL)
        self._inner = self._replaced or MethodType(getattr(type(module), CALL), module)
        vars(module)[CALL] = self

    def remove(self) -> None:
        if (attributes := vars(self._module)).get(CALL) is self:
            del attributes[CALL]
            if self._replaced:
                attributes[CALL] = self._replaced

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            _distrust_all()
        else:
            self._note()
        return self._inner(*args, **kwargs)

    @never_compiled
    def _note(self) -> None:
        self._arrivals.note_call(self, self.flats)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[nn.Module, str]]:
        """A copy of the module has its own, plain call."""
        return getattr, (self._module, CALL)


class _Arriving(nn.Parameter):
    """A parameter whose new weights may not have come. Using it makes it an ordinary one again."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:  # as in `type(parameter)(values)`
        return nn.Parameter(*args, **kwargs)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if name_of(func) in _NOT_THE_VALUES:
            with without_subclass_dispatch():
                return func(*args, **kwargs)
        _wait_for([args, kwargs])
        return func(*args, **kwargs)

    def detach(self) -> torch.Tensor:
        _wait_for(self)
        # `nn.Parameter(parameter)` calls this for a subclass, and wants the same class back.
        if calling_frame(outside=__name__).f_code is nn.Parameter.__new__.__code__:
            return nn.Parameter(self)
        return self.detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _wait_for(self)
        return copy.deepcopy(self, memo)


_Arriving.__name__ = _Arriving.__qualname__ = nn.Parameter.__name__


def _make_ordinary(parameter: Any) -> None:
    if type(parameter) is _Arriving:
        parameter.__class__ = nn.Parameter  # type: ignore[assignment]


def _wait_for(value: Any) -> None:
    if type(value) is _Arriving:
        if arrivals := _by_parameter.get(id(value)):
            arrivals.note_use(value)
        _make_ordinary(value)
    elif isinstance(value, list | tuple | dict):
        for member in value.values() if isinstance(value, dict) else value:
            _wait_for(member)


def _distrust_all() -> None:
    """The compiler runs this as it traces a module's call, and leaves it out of the graph."""
    for arrivals in list(_all):
        arrivals.distrust()


def _stand_aside(*_: object) -> None:
    """The compiler is about to trace, and must find plain parameters, now and in later calls."""
    for arrivals in list(_all):
        if arrivals.is_waiting:
            arrivals.distrust()


def _wait_for_all() -> None:
    for arrivals in list(_all):
        with suppress(Exception):  # the next use raises it
            arrivals.wait_for_all()


@cache
def _prepare_process() -> None:
    torch.compiler.assume_constant_result(_distrust_all)
    compile_callees_only(FirstUse.__call__)
    method = vars(_Arriving)["__torch_function__"].__func__
    _Arriving.__torch_function__ = classmethod(never_compiled(method))  # type: ignore[method-assign,assignment]
    _Arriving.detach = never_compiled(_Arriving.detach)  # type: ignore[method-assign]
    # A child has none of the threads that bring the weights.
    os.register_at_fork(before=_wait_for_all)
    atexit.register(_finish_at_exit)


def _finish_at_exit() -> None:
    """The other ranks need this one's part. After an uncaught error they may never send theirs."""
    if not hasattr(sys, "last_value"):
        _wait_for_all()
