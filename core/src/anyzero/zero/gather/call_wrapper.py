"""Stand between a module and its callers, outside all of its hooks.

Hooks of our own would run before the user's later ones, miss a KeyboardInterrupt, and be traced by
torch.compile. This traces as a plain call when there is nothing to gather, and otherwise breaks
the graph around the module.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import nn

from anyzero._torch_private import (
    CALL,
    COMPILED_CALL,
    COUNTS_STORAGE_USERS,
    compile_callees_only,
    forward_hooks,
    in_transform,
    never_compiled,
)
from anyzero.zero.gather.calls import ModuleCall
from anyzero.zero.gather.gatherer import Gatherer
from anyzero.zero.params.placeholder import keep_from_compiler, refuse_transformed
from anyzero.zero.params.unit import Unit

_BEFORE_GATHERING = "_before_gathering"


def call_before_gathering(module: nn.Module, check: Callable[[], object]) -> None:
    """Run `check` before a call of the module gathers weights, if no other module is running."""
    vars(module)[_BEFORE_GATHERING] = check


def wrap_calls(
    needs: Mapping[nn.Module, Sequence[Unit]],
    gatherer: Gatherer,
    before_forward: Callable[[], None],
) -> list["CallWrapper"]:
    """Wrap the modules that need units, and their children.

    `before_forward` comes before each outermost call, and may wrap the modules anew.
    """
    wrappers = []
    for module in {child: None for parent in needs for child in (parent, *parent.children())}:
        if isinstance(module, torch.jit.ScriptModule):
            continue
        is_compiled = vars(module).get(COMPILED_CALL) is not None
        attributes = [CALL, COMPILED_CALL] if is_compiled else [CALL]
        for wrapper in [CallWrapper(module, attribute) for attribute in attributes]:
            wrapper.start(gatherer, needs.get(module, ()), before_forward)
            wrappers.append(wrapper)
    return wrappers


class CallWrapper:
    """What tells the gatherer when one module is entered and left.

    Until `start`, and in a copy of the model, it only passes calls on.
    """

    def __init__(self, module: nn.Module, attribute: str = CALL) -> None:
        self._module, self._attribute = module, attribute
        self._replaced = vars(module).get(attribute)
        self._inner = self._replaced or MethodType(getattr(type(module), CALL), module)
        self._gatherer: Gatherer | None = None
        self._units: Sequence[Unit] = ()
        self._before_forward: Callable[[], None] | None = None

    def start(
        self, gatherer: Gatherer, units: Sequence[Unit], before_forward: Callable[[], None]
    ) -> None:
        self._gatherer, self._units, self._before_forward = gatherer, units, before_forward
        _keep_frames_from_compiler()
        vars(self._module)[self._attribute] = self.call

    def stop(self) -> None:
        self._gatherer, self._units, self._before_forward = None, (), None
        attributes = vars(self._module)
        if attributes.get(self._attribute) == self.call:
            _restore(attributes, self._attribute, self._replaced)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        is_in_forward, is_held = True, bool(self._units)
        for unit in self._units:
            is_in_forward = is_in_forward and unit.is_in_forward
            is_held = is_held and unit.is_held
        is_held = is_held and not torch.is_grad_enabled()  # or backward will have to be followed
        if (is_held or is_in_forward) and torch.compiler.is_dynamo_compiling():
            return self._inner(*args, **kwargs)
        gatherer = self._gatherer
        if gatherer is None or (
            gatherer.calls and (is_held or (is_in_forward and not forward_hooks(self._module)))
        ):
            return self._inner(*args, **kwargs)
        if not gatherer.calls and self._is_replaced():
            return self._module(*args, **kwargs)
        depth, hooked = len(gatherer.calls), None
        try:
            hooked = self._enter(gatherer)
            output = self._inner(*args, **kwargs)
            self._leave(gatherer, hooked, [*args, *kwargs.values()], output)
            return output
        finally:
            if len(gatherer.calls) > depth:  # it has raised
                self._unwind(gatherer, hooked, depth)

    @never_compiled
    def _is_replaced(self) -> bool:
        if self._before_forward:
            self._before_forward()
        return self._gatherer is None

    @never_compiled
    def _enter(self, gatherer: Gatherer) -> "_HookedForward | None":
        if in_transform() and not gatherer.calls:
            refuse_transformed(self._module)
        if self._units and not gatherer.calls and _BEFORE_GATHERING in vars(self._module):
            vars(self._module)[_BEFORE_GATHERING]()
        call = gatherer.enter_forward(self._units)
        return _HookedForward(self._module, call) if forward_hooks(self._module) else None

    @never_compiled
    def _leave(
        self, gatherer: Gatherer, hooked: "_HookedForward | None", inputs: list[Any], output: Any
    ) -> None:
        if hooked:
            hooked.protect_views()
            hooked.remove()
            gatherer.expose(inputs, output)
        gatherer.prepare_backward(self._module, inputs, output)
        gatherer.leave_forward(len(gatherer.calls) - 1)

    @never_compiled
    def _unwind(self, gatherer: Gatherer, hooked: "_HookedForward | None", depth: int) -> None:
        if hooked:
            hooked.remove()
        gatherer.note_raise(depth)
        gatherer.leave_forward(depth)

    def __reduce__(self) -> tuple[type, tuple[nn.Module]]:
        return CallWrapper, (self._module,)


class _HookedForward:
    """A stand-in for one call's `forward`, which counts the views of weights that hooks keep."""

    def __init__(self, module: nn.Module, call: ModuleCall) -> None:
        self._buffers = [flat.whole for unit in call.held for flat in unit.flats]
        self._attributes = vars(module)
        self._replaced = self._attributes.get("forward")
        self._forward: Callable[..., Any] = module.forward
        self._counts: list[list[int]] = []
        self._count()
        self._attributes["forward"] = self.call

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        self.remove()
        self._count()
        output = self._forward(*args, **kwargs)
        self._count()
        return output

    @never_compiled
    def remove(self) -> None:
        if self._attributes.get("forward") == self.call:
            _restore(self._attributes, "forward", self._replaced)

    def protect_views(self) -> None:
        self._count()
        for buffer, *counts in zip(self._buffers, *self._counts, strict=True):
            if counts[1] > counts[0] or counts[-1] > counts[-2] or not COUNTS_STORAGE_USERS:
                buffer.protect_views()

    @never_compiled
    def _count(self) -> None:
        self._counts.append([buffer.outside_views for buffer in self._buffers])


@cache
def _keep_frames_from_compiler() -> None:
    keep_from_compiler()
    for function in (CallWrapper.call, _HookedForward.call, forward_hooks):
        compile_callees_only(function)


def _restore(attributes: dict[str, Any], name: str, replaced: object) -> None:
    if replaced is None:
        del attributes[name]
    else:
        attributes[name] = replaced
