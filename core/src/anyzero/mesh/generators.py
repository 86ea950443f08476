"""Random number generators besides the usual ones, which a checkpoint is to save too."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn


class Generator(NamedTuple):
    """A random number generator, as the two functions that get and set its state."""

    get: Callable[[], Any]
    set: Callable[[Any], None]


_of_process: dict[str, Generator] = {}
_of_modules = WeakKeyDictionary[nn.Module, dict[str, Generator]]()


def register_generator(name: str, generator: Generator, module: nn.Module | None = None) -> None:
    """Save it in the checkpoints of any model that has the module, or with none, of every model.

    Every rank registers the same names. The generator must not refer to the module.
    """
    (_of_process if module is None else _of_modules.setdefault(module, {}))[name] = generator


def generators_of(model: nn.Module) -> dict[str, Generator]:
    found = dict(_of_process)
    for module in model.modules() if _of_modules else ():
        found |= _of_modules.get(module, {})
    return found
