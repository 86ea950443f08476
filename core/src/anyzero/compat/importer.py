"""Serve the table in `paths` as modules, under `deepspeed` and under `anyzero`.

A module is empty, and looks each name up when it is asked for. So importing one loads nothing, and
both packages hand out the same objects.
"""

import sys
from functools import cache, partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any, NoReturn

from anyzero.compat.paths import EXPORTS, NOT_BUILT, SAME_AS
from anyzero.errors import AnyzeroError

VERSION = "0.20.3+anyzero"


class Importer:
    """A finder and a loader."""

    def __init__(self, package: str) -> None:
        self._prefix = f"{package}."

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(self._prefix) or not _exists(_path_of(name)):
            return None
        is_package = bool(_children(_path_of(name)))
        return ModuleSpec(name, self, origin="anyzero", is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        vars(module).update(__getattr__=partial(look_up, name), __dir__=partial(names_in, name))

    def get_code(self, name: str) -> CodeType:
        """What `python -m` runs."""
        return compile(f"from {name} import main; main()", name, "exec")


def become_deepspeed(package: ModuleType) -> None:
    """All that the `deepspeed` package does."""
    importer = Importer(package.__name__)
    sys.meta_path.insert(0, importer)
    importer.exec_module(package)
    major, minor, patch = map(int, VERSION.partition("+")[0].split("."))
    vars(package).update(__version__=VERSION, version=VERSION)
    vars(package).update(__version_major__=major, __version_minor__=minor, __version_patch__=patch)


def look_up(module: str, name: str) -> Any:
    path = _path_of(module)
    if name == "__all__":
        return sorted(_exported(path))
    if not name.startswith("__"):
        if source := _exported(path).get(name):
            return getattr(import_module(source[0]), source[1])
        if reason := _not_built(path).get(name):
            return _stand_in(name, reason)
        if name in _children(path):
            return import_module(f"{module}.{name}")
    raise AttributeError(
        f"module {module!r} has no attribute {name!r}. If DeepSpeed has it, anyzero has not built "
        "it: see docs/migrating.md."
    )


def names_in(module: str) -> list[str]:
    path = _path_of(module)
    return sorted({*_exported(path), *_children(path)})


def _path_of(module: str) -> str:
    first, *rest = module.split(".")[1:] or [""]
    return ".".join([SAME_AS.get(first, first), *rest])


def _exists(path: str) -> bool:
    return path in EXPORTS or path in NOT_BUILT or bool(_children(path))


@cache
def _children(path: str) -> set[str]:
    prefix = f"{path}." if path else ""
    below = (other for other in (*EXPORTS, *NOT_BUILT, *SAME_AS) if other.startswith(prefix))
    return {other.removeprefix(prefix).partition(".")[0] for other in below} - {""}


@cache
def _exported(path: str) -> dict[str, tuple[str, str]]:
    """Each name, with the module that has the object and its name there."""
    found = {}
    for inner, names in EXPORTS.get(path, {}).items():
        home = f"anyzero.{inner}"
        for name in import_module(home).__all__ if names == "*" else names.split():
            theirs, _, ours = name.partition("=")
            found[theirs] = home, ours or theirs
    return found


def _not_built(path: str) -> dict[str, str]:
    return {name: why for why, names in NOT_BUILT.get(path, {}).items() for name in names.split()}


@cache
def _stand_in(name: str, reason: str) -> type:
    """A class, so that annotations, subclasses and `isinstance` work until it is used."""

    class NotBuilt(type):
        def __call__(cls, /, *args: Any, **kwargs: Any) -> NoReturn:
            raise AnyzeroError(f"anyzero has no {name}. {reason}")

        def __getattr__(cls, attribute: str) -> NoReturn:
            raise AttributeError(f"anyzero has no {name}, and so no {attribute}. {reason}")

    return NotBuilt(name, (), {"__doc__": reason})
