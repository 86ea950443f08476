"""Initialise a model that was built on the meta device, a module at a time and in shards.

The constructor's own values are lost. So each module is asked for them again, children first: by
`_init_weights` inside a transformers model, and elsewhere by `reset_parameters`. Whatever shows
that this would not give what the constructor gave is refused. So is a class whose constructor
may have done what nothing could show, unless it has such a method of its own.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from anyzero._torch_private import version
from anyzero.checkpoint.export.description import transformers_model_in
from anyzero.config.zero_schema import Offload
from anyzero.engine.initialization import meta
from anyzero.errors import ConfigError
from anyzero.zero.early_shard import early_shard_of
from anyzero.zero.init.construction import Construction
from anyzero.zero.params.placeholder import make_placeholder
from anyzero.zero.transport import Transport

_RESETS = ("reset_parameters", "_reset_parameters")
_OTHER_INITS = ("_init_weights", "init_weights", "initialize_weights")
_CURE = (
    "Give its module, or one above it, a reset_parameters() that sets it. Or pass checkpoint=, or "
    "build the model under zero.Init, which runs its constructor as it is."
)


class _Step(NamedTuple):
    """One module, and how it is initialised."""

    module: nn.Module
    initialise: Callable[[], object] | None
    is_transformers: bool


def draw_values(
    model: nn.Module, tensors: Collection[torch.Tensor], transport: Transport, offload: Offload
) -> None:
    """Leave those meta tensors as `zero.Init` would, and all others as they are. Collective."""
    steps, blank = list(_steps(model, None, set())), set(tensors)
    with transport.coordinator.failing_together():
        _refuse_other_inits(model, steps, blank)
        _refuse_constructors(model, blank)
    drawing = _Drawing(steps, blank)
    try:
        with transport.together("initialize(), drawing the weights"):
            with _shielding(steps, blank) as assigned:
                drawing.run(model, Construction(transport, offload, None), transport.device)
            drawing.writes.update(assigned)
            named = (*model.named_parameters(), *model.named_buffers())
            faults = [(name, drawing.fault_of(t)) for name, t in named if t in blank]
        with transport.coordinator.failing_together():
            for name, fault in faults:
                if fault:
                    raise ConfigError(f"{name} is on the meta device, and {fault}. {_CURE}")
    except BaseException:
        disown(blank)
        raise


class _Drawing:
    """The running of the modules' initialisation, and the record of what it has written."""

    def __init__(self, steps: list[_Step], blank: set[torch.Tensor]) -> None:
        self._steps, self._blank = steps, blank
        self.writes = Counter[torch.Tensor]()
        self._last_writers: dict[torch.Tensor, nn.Module] = {}
        # torch counts the writes to a tensor even on the meta device.
        self._writes_in_constructor = {tensor: version(tensor) for tensor in blank}
        self._holders: dict[torch.Tensor, list[_Step]] = {}
        for step in steps:
            for tensor in _own_tensors(step.module).values():
                self._holders.setdefault(tensor, []).append(step)

    def run(self, model: nn.Module, construction: Construction, device: torch.device) -> None:
        for module, initialise, _ in self._steps:
            for tensor in _own_tensors(module).values():
                if tensor in self._blank and tensor.is_meta:
                    vars(tensor).pop("_is_hf_initialized", None)
                    unset = math.nan if tensor.is_floating_point() else 0
                    meta.give_values(tensor, torch.full_like(tensor, unset, device=device))
            construction.adopt_all(module)
            if initialise:
                before = {t: version(t) for t in (*module.parameters(), *module.buffers())}
                initialise()
                for tensor in [t for t, count in before.items() if version(t) > count]:
                    self.writes[tensor] += version(tensor) - before[tensor]
                    self._last_writers[tensor] = module
            construction.close_idle()
        construction.finish(model)

    def fault_of(self, tensor: torch.Tensor) -> str | None:
        """Why its values are not those that a constructor would have given. Collective."""
        values = early.exact_values() if (early := early_shard_of(tensor)) else tensor
        if values.isnan().any() if values.is_floating_point() else not self.writes[tensor]:
            return "the model's own initialisation does not set it"
        if any(step.is_transformers for step in self._holders[tensor]):
            return None
        if self.writes[tensor] < self._writes_in_constructor[tensor]:
            return "the constructor has done more to it than reset_parameters() does"
        holders = [step.module for step in self._holders[tensor]]
        if len(set(map(type, holders))) > 1 and self._last_writers.get(tensor) in holders:
            return "the modules that share it initialise it in different ways"
        return None


def _steps(module: nn.Module, maker: Any, seen: set[nn.Module]) -> Iterator[_Step]:
    """`maker` is the nearest transformers model above the module."""
    seen.add(module)
    maker = module if transformers_model_in(module) is module else maker
    for child in module.children():
        if child not in seen:
            yield from _steps(child, maker, seen)
    if maker is not None:
        yield _Step(module, partial(maker._init_weights, module), True)
    else:
        resets = (getattr(module, name) for name in _RESETS if hasattr(type(module), name))
        yield _Step(module, next(resets, None), False)


def _refuse_other_inits(model: nn.Module, steps: list[_Step], blank: set[torch.Tensor]) -> None:
    """Such code often writes through `.data`, which leaves no trace on the meta device."""
    names = {module: name or "The model" for name, module in model.named_modules()}
    for module, initialise, _ in steps:
        other = next((name for name in _OTHER_INITS if hasattr(type(module), name)), None)
        if other and not initialise and not blank.isdisjoint(module.parameters()):
            raise ConfigError(
                f"{names[module]} has weights on the meta device, and its own {other}, which "
                "anyzero cannot know how to call. Give it a reset_parameters() that does so."
            )
        for kind in getattr(type(module), "adapter_layer_names", ()):
            adapters = getattr(module, kind, None)
            if isinstance(adapters, nn.Module) and not blank.isdisjoint(adapters.parameters()):
                raise ConfigError(
                    f"{names[module]}.{kind} is an adapter on the meta device, which only peft "
                    "can initialise. Build the base model under zero.Init instead."
                )


def _refuse_constructors(model: nn.Module, blank: set[torch.Tensor]) -> None:
    """A constructor may have given its layers other values than their own, and left no trace."""
    answered_for = set[nn.Module]()
    for module in model.modules():
        kind, constructor = type(module), _definer(type(module), "__init__")
        if module in answered_for or _is_from(constructor, "torch", "peft"):
            continue
        if transformers_model_in(module) is module:
            method, tensors = "_init_weights", module.parameters()
            is_own = not _is_from(_definer(kind, method), "transformers")
            is_answered_for = is_own or _is_from(constructor, "transformers")
        else:
            method, tensors = "reset_parameters", _outside_transformers(module)
            # An inherited one knows nothing of what a subclass's constructor does.
            is_answered_for = any(issubclass(_definer(kind, n), constructor) for n in _RESETS)
        if is_answered_for:
            answered_for.update(module.modules())
        elif not blank.isdisjoint(tensors):
            raise ConfigError(
                f"{kind.__name__} was built on the meta device, and has no {method}() of its own. "
                "So any values that its constructor assigned, or wrote through .data, would be "
                "lost. Give it one that sets them, or that changes nothing if its layers' default "
                "values are right. Or pass checkpoint=, or build the model under zero.Init."
            )


def _definer(kind: type, method: str) -> type:
    """The class that it has the method from, or `object` if it has none."""
    return next((base for base in kind.__mro__ if method in vars(base)), object)


def _is_from(kind: type, *libraries: str) -> bool:
    return kind.__module__.partition(".")[0] in libraries


def _outside_transformers(module: nn.Module) -> Iterator[torch.Tensor]:
    if transformers_model_in(module) is not module:
        yield from module.parameters(recurse=False)
        for child in module.children():
            yield from _outside_transformers(child)


@contextmanager
def _shielding(steps: list[_Step], blank: set[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Put meta stand-ins in the place of the tensors that are not to be written.

    Afterwards the list has the buffers that the body gave values to by assigning to their names.
    """
    slots, seen, assigned = [], set[torch.Tensor](), list[torch.Tensor]()
    for module, _, is_transformers in steps:
        for name, tensor in _own_tensors(module).items():
            slots.append((module, name, tensor))
            # transformers ties its weights after it has initialised them, so the first counts.
            if tensor not in blank or (is_transformers and tensor in seen):
                setattr(module, name, meta.stand_in_for(tensor))
            seen.add(tensor)
    try:
        yield assigned
    finally:
        for module, name, tensor in slots:
            if (present := getattr(module, name)) is not tensor:
                if tensor in blank and not (present.is_meta or isinstance(tensor, nn.Parameter)):
                    assigned.append(tensor.copy_(present))
                setattr(module, name, tensor)


def _own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])


def disown(tensors: Collection[torch.Tensor]) -> None:
    """Make sure that no later `initialize` takes unfinished weights for the model's own."""
    for tensor in tensors:
        if early := early_shard_of(tensor):
            early.let_go()
        if isinstance(tensor, nn.Parameter) and not tensor.is_meta:
            make_placeholder(tensor, tensor.new_empty(0))
