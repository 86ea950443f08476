"""What the model's code can reach while its forward runs, by paths that every rank can follow."""

import contextvars
import sys
import threading
from argparse import Namespace
from collections import UserDict, UserList, deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from types import CellType, FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from anyzero.parallel.pipeline.replay.operations import is_ours

Path = tuple[Any, ...]
"""The label of each key, index or attribute on the way from the roots to a value."""

SEQUENCES = (list, tuple, deque, set)

# Their globals keep nothing for a model's loss. A search would spend most of its time there.
_LIBRARIES = sys.stdlib_module_names | {"anyzero", "numpy", "torch", "transformers"}
_STAGE = f"{__package__}.stage"
_LAST_ENTRIES = 2048  # of a container, which may be a whole data set
_WIDEST = 256  # what a longer sequence holds is not searched
_SKIPPED = frozenset({"_modules", "_parameters", "__builtins__", "__warningregistry__"})
_NAMESPACES = (Namespace, SimpleNamespace, threading.local, UserDict, UserList)
_WRAPPERS = {
    FunctionType: ("__globals__", "__closure__", "__defaults__", "__dict__"),
    MethodType: ("__self__", "__func__"),
    partial: ("func", "args", "keywords"),
    CellType: ("cell_contents",),
}


class _ModuleKey(NamedTuple):
    """The label of a dict's key that is one of the model's modules."""

    name: str


class Holder(NamedTuple):
    """A container or an object, and what it held when it was found."""

    item: Any
    path: Path
    parts: dict[Any, Any]


class Reach:
    """The objects around one model."""

    def __init__(self, model: nn.Module, layers: Collection[nn.Module]) -> None:
        self._modules = dict(model.named_modules())
        self._names = {id(module): name for name, module in self._modules.items()}
        inside = {module for layer in layers for module in layer.modules()}
        self._outer = [module for module in self._modules.values() if module not in inside]
        self._packages = {_package_of(type(module).__module__) for module in model.modules()}

    def search(self, modules: Iterable[nn.Module]) -> list[Holder]:
        """All that a layer with those modules might change, each by its shortest path."""
        roots = self._roots([*self._outer, *modules])
        waiting = deque[tuple[Path, Any]](((label,), item) for label, item in roots.items())
        found: dict[int, Holder] = {}
        while waiting:
            path, item = waiting.popleft()
            if id(item) in found or not self._is_searched(item, path):
                continue
            found[id(item)] = Holder(item, path, parts := parts_of(item))
            if not issubclass(type(item), SEQUENCES) or len(parts) <= _WIDEST:
                waiting += (
                    ((*path, self.label(key, part)), part)
                    for key, part in parts.items()
                    if type(part) not in (int, float, str) and key not in _SKIPPED
                )
        return list(found.values())

    def follow(self, path: Path) -> tuple[Any, Any]:
        """The last holder on the path that this rank has, and the key that would come next."""
        holder = self._roots(self._modules.values())
        for depth, label in enumerate(path, 1):
            parts = holder if depth == 1 else parts_of(holder)
            keys = [key for key, part in parts.items() if self.label(key, part) == label]
            if not keys or depth == len(path):
                break
            holder = parts[keys[0]]
        if keys:
            return holder, keys[0]
        return holder, self._modules[label.name] if isinstance(label, _ModuleKey) else label

    def label(self, key: Any, part: Any) -> Any:
        """What every rank calls that key."""
        if type(key) is int and type(part) in (FunctionType, MethodType):
            return part.__qualname__  # ranks number their hooks differently
        if type(key) in (str, int, float, bool):
            return key
        if type(key) is tuple:
            return tuple(self.label(each, None) for each in key)
        if id(key) in self._names:
            return _ModuleKey(self._names[id(key)])
        return str(key) if type(key) in (torch.device, torch.dtype) else type(key).__name__

    def _roots(self, modules: Iterable[nn.Module]) -> dict[Any, Any]:
        roots: dict[Any, Any] = {("module", self._names.get(id(m), "?")): m for m in modules}
        variables = {("context", v.name): value for v, value in contextvars.copy_context().items()}
        return roots | variables_of_the_forward() | variables

    def _is_searched(self, item: Any, path: Path) -> bool:
        kind = type(item)  # `isinstance` would run the code of lazy proxies
        if path[-1] == "__globals__":
            return not is_library(item.get("__name__"))
        if is_ours(item):
            return issubclass(kind, nn.Module)
        if issubclass(kind, (dict, *SEQUENCES, *_NAMESPACES, nn.Module)):
            return True
        if kind in _WRAPPERS and kind is not FunctionType:
            return True
        if issubclass(kind, ModuleType):
            name = object.__getattribute__(item, "__dict__").get("__name__")
        else:
            definition = item if issubclass(kind, (type, FunctionType)) else kind
            name = getattr(definition, "__module__", "")
        if is_library(name) or issubclass(kind, torch.Tensor):
            return False
        # A dependency is searched only if one of the model's modules or hooks is its own.
        is_in_a_hook = any(type(label) is str and label.endswith("_hooks") for label in path[-4:])
        package = _package_of(name)
        return is_in_a_hook or package in self._packages or not _is_installed(package)


def parts_of(item: Any) -> dict[Any, Any]:
    """Its entries or its attributes. None of its own code runs."""
    kind: Any = type(item)
    if issubclass(kind, dict):
        return dict(islice(reversed(dict.items(item)), _LAST_ENTRIES))
    if base := next((base for base in SEQUENCES if issubclass(kind, base)), None):
        return dict(enumerate(base.__iter__(item))) if len(item) <= _LAST_ENTRIES else _tail(item)
    if issubclass(kind, type):
        return {**vars(item), "__bases__": item.__bases__}
    if issubclass(kind, _NAMESPACES):
        return {"__dict__": vars(item)}
    parts = {} if kind in _WRAPPERS else {"__class__": kind}
    for name in _WRAPPERS.get(kind) or ("__dict__", *getattr(kind, "__slots__", ())):
        with suppress(AttributeError, ValueError):  # a slot or a cell that is empty
            parts[name] = object.__getattribute__(item, name)
    return parts


def name_of_place(path: Path) -> str:
    """For a message, as in `trainer.features`."""
    labels = (label for label in (path[0][-1], *path[1:]) if type(label) is str and label)
    return ".".join(label for label in labels if label != "cell_contents" and label[:2] != "__")


def variables_of_the_forward() -> dict[Any, Any]:
    """The locals and the globals of each function of the model's that is running."""
    frame: FrameType | None = sys._getframe(1)
    variables: dict[Any, Any] = {}
    while frame and (module := frame.f_globals.get("__name__")) != _STAGE:
        if not is_library(module):
            function = frame.f_code.co_name, frame.f_code.co_firstlineno
            variables["globals", module] = frame.f_globals
            variables |= {(function, name): value for name, value in frame.f_locals.items()}
        frame = frame.f_back
    return variables


def is_library(module: object) -> bool:
    return _package_of(module) in _LIBRARIES and not str(module).startswith("transformers.models.")


def _tail(sequence: Any) -> dict[int, Any]:
    return {len(sequence) - 1: None if isinstance(sequence, set) else sequence[-1]}


def _package_of(module: object) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


@cache
def _is_installed(package: str) -> bool:
    """Whether it is a dependency, and not the user's own code."""
    return "-packages" in str(getattr(sys.modules.get(package), "__file__", ""))
