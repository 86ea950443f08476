"""Stand between a model's `generate` and its callers, so that the user need wrap nothing."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from operator import itemgetter
from typing import Any

from torch import nn

from anyzero._torch_private import compile_callees_only, never_compiled
from anyzero.zero.gather.gatherer import Gatherer
from anyzero.zero.generation.budget import Budget
from anyzero.zero.generation.estimate import Call
from anyzero.zero.params.flat import Flat, FlatContext
from anyzero.zero.params.unit import Unit

_CONTINUOUS_BATCHING = "generate_batch"
_METHODS = ("generate", _CONTINUOUS_BATCHING)


def wrap_generation(
    model: nn.Module, units: Mapping[Flat, Unit], gatherer: Gatherer, context: FlatContext
) -> list["GenerateWrapper"]:
    """Wrap the generating methods of the model and its parts. Every rank must call it."""
    if all(flat.plan.keeps_whole for flat in units):  # no token waits for a gather
        return []
    compile_callees_only(GenerateWrapper.__call__)
    budget, wrappers = Budget(context), []
    for module in model.modules():
        if names := [name for name in _METHODS if _has_method(module, name)]:
            parameters = set(module.parameters())
            own = (unit for flat, unit in units.items() if parameters.intersection(flat.parameters))
            if own_units := list(dict.fromkeys(own)):
                wrappers += [
                    GenerateWrapper(module, name, own_units, gatherer, budget) for name in names
                ]
    return wrappers


class GenerateWrapper:
    """One module's `generate`, which holds that module's units for as long as it runs.

    It answers as the method does, to whatever inspects it. A copy of the model has the method.
    """

    def __init__(
        self,
        module: nn.Module,
        name: str,
        units: Sequence[Unit],
        gatherer: Gatherer,
        budget: Budget,
    ) -> None:
        self._module, self._name = module, name
        self._replaced: Callable[..., Any] | None = vars(module).get(name)
        self._parts: tuple[Sequence[Unit], Gatherer, Budget] | None = units, gatherer, budget
        self.__doc__ = self._method.__doc__
        vars(module)[name] = self

    def stop(self) -> None:
        self._parts, attributes = None, vars(self._module)
        if attributes.get(self._name) is self:
            del attributes[self._name]
            if self._replaced:
                attributes[self._name] = self._replaced

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Under torch.compile, only the method itself is traced."""
        afterwards = ExitStack()
        try:
            method, kwargs = self._prepare(args, kwargs, afterwards)
            return method(*args, **kwargs)
        finally:
            _close(afterwards)

    @never_compiled
    def _prepare(
        self, args: Sequence[Any], kwargs: dict[str, Any], afterwards: ExitStack
    ) -> tuple[Callable[..., Any], dict[str, Any]]:
        """Start generating, and return the method with the keyword arguments to give it."""
        method = self._method
        if self._parts is None:
            return method, kwargs
        units, gatherer, budget = self._parts
        if not gatherer.is_generating:  # it is when peft's `generate` calls that of its base model
            afterwards.callback(budget.give_back_memory)
            divide = partial(budget.divide, units, Call(self._module, args, kwargs))
            afterwards.enter_context(gatherer.generating(divide))
        if self._name == _CONTINUOUS_BATCHING:
            gatherer.hold()  # now, because it sizes its cache by the memory that it finds free
            # A kept manager's graphs would go on reading the memory where the weights were.
            if destroy := getattr(self._module, "destroy_cached_continuous_batching_manager", None):
                afterwards.callback(destroy)
        elif not budget.is_in_lockstep and _syncs_by_default(method, args, kwargs):
            gatherer.hold()
            if not budget.ranks_keep_step:
                return method, kwargs | {"synced_gpus": False}
        return method, kwargs

    @property
    def _method(self) -> Callable[..., Any]:
        """Looked up each time, since libraries patch the class."""
        return self._replaced or getattr(type(self._module), self._name).__get__(self._module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._method)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._method, name)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        if self._replaced:
            return itemgetter(0), ([self._replaced],)
        return getattr, (self._module, self._name)  # the copy has no attributes yet


@never_compiled
def _close(stack: ExitStack) -> None:
    stack.close()


def _syncs_by_default(
    method: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> bool:
    """Whether transformers would make an all-reduce for each token, only because of stage 3.

    That is a waste if all units are held, and a hang if some rank is not generating.
    """
    integration = sys.modules.get("transformers.integrations.deepspeed")
    if not (integration and integration.is_deepspeed_zero3_enabled()):
        return False
    by_keyword = list(inspect.signature(method).parameters.values())[len(args) :]
    has_default = any(each.name == "synced_gpus" and each.default is None for each in by_keyword)
    return has_default and kwargs.get("synced_gpus") is None


def _has_method(module: nn.Module, name: str) -> bool:
    if name in vars(module):
        return callable(vars(module)[name])
    return inspect.isfunction(inspect.getattr_static(type(module), name, None))
