"""What a program may import, and the members of what it is handed."""

import ast
import enum
import inspect
import re
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from anyzero.compat import importer, members, paths
from anyzero.compat.strategies import OnAnyBackend
from anyzero.engine.footprint import Footprint
from anyzero.optim.optimizer import ShardedOptimizer
from anyzero.zero.params.marks import mark
from tests.surface.decisions import LIGHTNING_MODULES, MODULES
from tests.surface.signatures import is_plain, members_of, package_of, signature, spelled


def under_anyzero():
    for name, value in _exported().items():
        yield from _described(name, value)
    for module in LIGHTNING_MODULES:  # read and not imported, since Lightning is optional
        source = Path(find_spec(module).origin).read_text()
        for name in ast.literal_eval(re.search(r"__all__ = (\[.*?])", source, re.S)[1]):
            yield f"{module}.{name}", "class"
            if name.endswith("Strategy"):
                yield f"{module}.{name}.__init__", signature(OnAnyBackend.__init__)
    yield from _members("engine.optimizer", ShardedOptimizer)
    yield from _adapted("engine", members.EngineMembers)
    yield from _adapted("engine", members.DataMembers)
    yield from ((f"engine.{name}", "def(self)") for name in [*members.GETTERS, *members.NEVER_ON])
    yield from _adapted("engine.optimizer", members.OptimizerMembers)
    yield from _members("engine.footprint()", Footprint)
    mark(parameter := torch.empty(0), parameter.shape, ranks=1)
    yield from ((f"parameter.{name}", "attribute") for name in vars(parameter))


def under_deepspeed():
    first_names = {id(ShardedOptimizer): "the class of engine.optimizer"}
    for path in sorted(paths.EXPORTS, key=lambda path: (path.count("."), path)):
        module, homes = _deepspeed(path), paths.EXPORTS[path]
        shorts = importer.look_up(module, "__all__")
        home, listed = next(iter(homes.items()))
        if listed == "*" and f"anyzero.{home}" in MODULES:
            yield f"{module}.*", f"anyzero.{home}.*"
            shorts = [short for short in shorts if f"anyzero.{home}.{short}" not in _exported()]
        for short in shorts:
            name = f"{module}.{short}"
            if short.endswith("Builder"):  # looking one up would select an accelerator
                yield name, "the accelerator's builder"
                continue
            value = importer.look_up(module, short)
            if is_plain(value):  # two constants that are equal are not one
                yield name, "text" if short == "version" else spelled(value)
                continue
            first = first_names.setdefault(id(value), _home_of(value) or name)
            yield from _described(name, value) if first == name else [(name, first)]
    for path, other in paths.SAME_AS.items():
        yield _deepspeed(path), _deepspeed(other)
    for path, reasons in paths.NOT_BUILT.items():
        for short in " ".join(reasons.values()).split():
            yield f"{_deepspeed(path)}.{short}", "not built"


def _adapted(name, adapter):
    return [(n, what) for n, what in _members(name, adapter) if not n.endswith(".__init__")]


def _deepspeed(path):
    return f"deepspeed.{path}".rstrip(".")


@cache
def _exported():
    modules = {path: import_module(path) for path in MODULES}
    return {f"{path}.{n}": getattr(m, n) for path, m in modules.items() for n in _names_in(m)}


def _names_in(module):
    """Its `__all__`, or else what it defines."""
    homes = {name: getattr(value, "__module__", None) for name, value in vars(module).items()}
    own = [name for name, home in homes.items() if home == module.__name__ and name[0] != "_"]
    return vars(module).get("__all__", own)


def _home_of(value):
    """The public name of a class or a function, or None. Of several, the others are aliases."""
    names = [name for name, other in _exported().items() if other is value and callable(value)]
    own = [name for name in names if name.endswith(f".{getattr(value, '__name__', '')}")]
    return next(iter(own + names), None)


def _described(name, value):
    if _home_of(value) not in (None, name):
        yield name, _home_of(value)
    elif inspect.ismodule(value):
        yield name, "module"
    elif package_of(value) == "torch":
        yield name, "torch's"
    elif inspect.isclass(value):
        bases = [_home_of(base) or base.__name__ for base in _public_bases(value)]
        yield name, f"class({', '.join(bases)})".removesuffix("()")
        yield from _members(name, value)
    elif inspect.isfunction(value):
        yield name, signature(value)
    else:
        yield name, spelled(value) if is_plain(value) else "object"


def _public_bases(kind):
    for base in kind.__bases__:
        if package_of(base) == "anyzero" and not _home_of(base):
            yield from _public_bases(base)
        elif package_of(base) not in ("abc", "typing") and base is not object:
            yield base


def _members(name, kind):
    """Leaves out those that are listed under a public base."""
    if issubclass(kind, enum.Enum):
        return [(f"{name}.{member.name}", repr(member.value)) for member in kind]
    inherited = {}
    for base in filter(_home_of, reversed(kind.__mro__[1:])):
        inherited |= members_of(base)
    return [(f"{name}.{n}", what) for n, what in members_of(kind).items() - inherited.items()]
