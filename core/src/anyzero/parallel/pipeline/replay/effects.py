"""What a layer leaves behind besides its output, so that a later stage can replay that too."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from operator import is_, is_not
from typing import Any

from torch import nn

from anyzero.parallel.pipeline.replay.operations import tensors_in

Edit = tuple[int, Any, Any]
"""Which container has changed, what it has lost, and what it has gained."""

_SIMPLE = (type(None), bool, int, float, str)


def collected_outputs() -> Any:
    """Where transformers' hooks are collecting hidden states and router logits, if they are."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    collector = getattr(capturing, "_active_collector", None)
    return None if collector is None else collector.get()


class Snapshot:
    """The lists and dicts that a layer is given, and its modules' attributes, before its call."""

    def __init__(
        self, given: Sequence[Any], modules: Sequence[nn.Module], varying: dict[nn.Module, set[str]]
    ) -> None:
        """`varying` gains the names of the attributes that a call sets to a number or a flag."""
        self._given, self._modules, self._varying = given, modules, varying
        self._contents = {
            at: dict(item) if isinstance(item, dict) else list(item)
            for at, item in enumerate(given)
            if isinstance(item, list | dict)
        }
        self._attributes = [vars(module).copy() for module in modules]

    def edits(self) -> list[Edit]:
        """The modules are numbered after what was given."""
        edits: list[Edit] = []
        for at, old in self._contents.items():
            new = self._given[at]
            if isinstance(old, dict):
                lost, gained = [key for key in old if key not in new], _changed(old, new)
                edits += [(at, lost, gained)] if lost or gained else []
            elif len(old) != len(new) or any(map(is_not, old, new)):
                kept = [*map(is_, old, new), False].index(False)
                edits.append((at, kept, new[kept:]))
        for at, (module, old) in enumerate(zip(self._modules, self._attributes, strict=True)):
            if stashed := self._stashed(module, old):
                edits.append((len(self._given) + at, [], stashed))
        return edits

    def _stashed(self, module: nn.Module, old: dict[str, Any]) -> dict[str, Any]:
        """Its new tensors, and each number that has ever changed: other ranks have the first."""
        new, stashed = vars(module), {}
        if len(old) != len(new) or any(map(is_not, old.values(), new.values())):
            for name, value in _changed(old, new).items():
                if type(value) in _SIMPLE:
                    self._varying.setdefault(module, set()).add(name)
                elif tensors_in([value]):
                    stashed[name] = value
        names = self._varying.get(module, ())
        return {n: new[n] for n in names if n in new and type(new[n]) in _SIMPLE} | stashed


def is_replayed_attribute(value: Any) -> bool:
    """Whether later stages see it too, when a layer sets its own attribute to it."""
    return type(value) in _SIMPLE or bool(tensors_in([value]))


def replay_edits(
    edits: list[Edit], given: Sequence[Any], modules: Sequence[nn.Module], undoing: ExitStack
) -> None:
    """Attributes are put back afterwards, since the layer may be another stage's on this rank."""
    for at, lost, gained in edits:
        if at >= len(given):
            for name, value in gained.items():
                set_for_now(vars(modules[at - len(given)]), name, value, undoing)
        elif isinstance(given[at], dict):
            for key in lost:
                del given[at][key]
            for key, value in gained.items():
                given[at][key] = value
        else:
            given[at][lost:] = gained


def set_for_now(attributes: dict[str, Any], name: str, value: Any, undoing: ExitStack) -> None:
    if name in attributes:
        undoing.callback(attributes.__setitem__, name, attributes[name])
    else:
        undoing.callback(attributes.pop, name, None)
    attributes[name] = value


def _changed(old: dict[Any, Any], new: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in new.items() if key not in old or old[key] is not value}
