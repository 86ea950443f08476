"""Let an optimizer's other methods, such as a schedule-free `eval`, see its state and the model.

A method runs on the model's own parameters until it looks up one's state. From there on it works
as the step does: it has this rank's state, and each parameter that it uses is its stand-in.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from anyzero._torch_private import calling_frame, map_tensors
from anyzero.optim._torch_private import tensors_in
from anyzero.optim.probe.trace import Trace
from anyzero.optim.rules.torch_rule import TorchRule
from anyzero.optim.shards import ParamShard
from anyzero.optim.state_view import StateView
from anyzero.zero.params.torch_calls import name_of
from anyzero.zero.sharded_param import sharded_param_of

# These are about the parameter, and not about its values.
_NOT_THE_VALUES = frozenset("grad requires_grad requires_grad_ dtype device ndim dim".split())


def _names_of(optimizer: Optimizer) -> list[str]:
    """The names of the public methods that torch's optimizers do not have."""
    kind = type(optimizer)
    names = [name for name in dir(kind) if name[0] != "_" and not hasattr(Optimizer, name)]
    return [name for name in names if inspect.isfunction(inspect.getattr_static(kind, name))]


def redirect(optimizer: Optimizer, also_on: Optimizer) -> None:
    """`also_on` gets each of the methods for which it has no name of its own."""
    for name in _names_of(optimizer):
        vars(optimizer)[name] = partial(_call, optimizer, name)
        if not hasattr(also_on, name):
            vars(also_on)[name] = vars(optimizer)[name]


def _call(optimizer: Optimizer, name: str, /, *args: Any, **kwargs: Any) -> Any:
    method, view = partial(getattr(type(optimizer), name), optimizer), optimizer.state
    # The step calls them too, one may call another, and the engine may be gone.
    if isinstance(view, StateView) and isinstance(view.rule, TorchRule) and not view.redirect:
        with _MethodCall(name, view, view.rule).running():
            return method(*args, **kwargs)
    return method(*args, **kwargs)


class _MethodCall(TorchFunctionMode):
    """One call of such a method. It involves other ranks only once it uses a stand-in."""

    def __init__(self, name: str, view: StateView, rule: TorchRule) -> None:
        super().__init__()
        self._name, self._view, self._rule = name, view, rule
        self._params = dict(view.params)
        """The parameter that a tensor is, or is the `.data` of."""
        self._has_state = self._has_weights = False
        self._trace, self._stack = Trace(), ExitStack()

    @contextmanager
    def running(self) -> Iterator[None]:
        self._view.settle()
        self._view.redirect = self._state_of
        try:
            with self._stack:
                with self, self._trace:
                    yield
                if self._rule.guard:
                    self._rule.guard.check(self._trace, self._name)
        finally:
            self._view.redirect = None
            self._view.settle()

    def _state_of(self, param: ParamShard) -> dict[str, Any]:
        self._has_state = True
        with self._trace.paused():
            self._rule.follow_state(self._trace, param)
            return self._rule.live_state(param)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        given = [t for t in tensors_in([args, list(kwargs.values())]) if t in self._params]
        if not given or name in _NOT_THE_VALUES:
            return func(*args, **kwargs)
        # The engine's `.data` property passes the method's use on, and then looks for itself.
        caller = calling_frame(outside=__name__).f_globals.get("__name__", "")
        if caller.startswith("anyzero.zero.") and name not in ("data", "data="):
            return func(*args, **kwargs)
        if not self._has_state:
            result = func(*args, **kwargs)
            if name in ("data", "detach"):  # as in `p.data.copy_(self.state[p]["z"])`
                self._params[result] = self._params[given[0]]
            return result
        if not self._has_weights:
            self._has_weights = True
            self._borrow_weights(self._params[given[0]])
        args, kwargs = map_tensors(self._stand_in, (args, kwargs))
        return args[0].copy_(args[1]) if name == "data=" else func(*args, **kwargs)

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        param = self._params.get(tensor)
        return self._rule.stand_ins[param.index] if param else tensor

    def _borrow_weights(self, first: ParamShard) -> None:
        owner = sharded_param_of(first.parameter)
        assert owner is not None
        with self._trace.paused():
            self._stack.enter_context(owner.model.editing(f"optimizer.{self._name}()"))
            self._stack.enter_context(self._rule.lending_weights())
        for param in self._params.values():
            self._trace.follow(param.index, [self._rule.stand_ins[param.index]])
