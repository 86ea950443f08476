"""Serve two tables as modules: DeepSpeed's paths, in `paths`, and anyzero's old ones, in `moved`.

A path in them becomes one of three things:

- an alias, which is the module at the new path, run only once;
- a module that has a file of its own, and gains the table's names;
- an empty module that looks each name up when it is asked for, so importing it loads nothing.

In the same way, the engine's and the optimizer's classes gain DeepSpeed's other members as they are
imported. So neither has to know of this package.

Every import under `anyzero` passes through here, so this imports nothing at the top but the tables.
"""

import sys
from functools import cache, partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import CodeType, ModuleType
from typing import Any, NoReturn

from anyzero.compat.moved import MOVED
from anyzero.compat.paths import EXPORTS, NOT_BUILT, SAME_AS
from anyzero.compat.version import git_branch, git_hash, version

VERSION = version

# Module: its class, and the function of `members` that answers for the names that the class lacks.
_ADAPTED = {
    "anyzero.engine.engine": ("Engine", "of_engine"),
    "anyzero.optim.optimizer": ("ShardedOptimizer", "of_optimizer"),
}
_STATE_VIEW = "anyzero.optim.state_view"


def find_under_anyzero(name: str, search_path: Any) -> ModuleSpec | None:
    """How to import a path that the tables know. Python's own finders deal with the others."""
    if target := _alias_target(name):
        is_package = target.submodule_search_locations is not None
        loader: Any = _AliasLoader(target)
        return ModuleSpec(name, loader, origin=target.origin, is_package=is_package)
    if name not in (*_ADAPTED, _STATE_VIEW) and not _has_table_names(name):
        return None
    spec = PathFinder.find_spec(name, search_path)
    if spec is None or spec.origin is None:  # a folder with no __init__.py is only a leftover
        return _table_spec(name)
    spec.loader = _ExtendingLoader(spec)  # type: ignore[assignment]
    return spec


def become_deepspeed(package: ModuleType) -> None:
    """All that the `deepspeed` package does."""
    from anyzero._imports import when_imported

    sys.meta_path.insert(0, _DeepSpeedFinder(package.__name__))
    _TableLoader().exec_module(package)
    major, minor, patch = map(int, VERSION.partition("+")[0].split("."))
    vars(package).update(__version__=VERSION, __git_hash__=git_hash, __git_branch__=git_branch)
    vars(package).update(__version_major__=major, __version_minor__=minor, __version_patch__=patch)
    when_imported("transformers.integrations.bitsandbytes", _shard_quantised_loads)


def _shard_quantised_loads() -> None:
    """transformers calls nothing of DeepSpeed's while it loads a quantised model."""
    import_module("anyzero.zero.init.context").shard_quantised_loads()


class _DeepSpeedFinder:
    """The finder of the paths under `deepspeed`, none of which has a file."""

    def __init__(self, package: str) -> None:
        self._prefix = f"{package}."

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.startswith(self._prefix) and _exists(_path_of(name)):
            return _table_spec(name)
        return None


class _TableLoader:
    """The loader of a module that has only the tables' names."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        vars(module).update(__getattr__=partial(look_up, name), __dir__=partial(names_in, name))

    def get_code(self, name: str) -> CodeType:
        """What `python -m` runs."""
        return compile(f"from {name} import main; main()", name, "exec")


class _AliasLoader:
    """The loader of an old path, which gives the module at the new one."""

    def __init__(self, target: ModuleSpec) -> None:
        self._target = target

    def create_module(self, spec: ModuleSpec) -> None:
        # Before Python lists a blank module under the old path, where another thread could find it.
        import_module(self._target.name)

    def exec_module(self, module: ModuleType) -> None:
        target = sys.modules[self._target.name]
        _add_table_names(target, module.__name__)
        sys.modules[module.__name__] = target  # an import returns what it finds here at the end

    def get_code(self, name: str) -> Any:
        """What `python -m` runs."""
        return self._target.loader.get_code(self._target.name)  # type: ignore[union-attr]


class _ExtendingLoader:
    """The loader of a module that has a file: it runs the file, and adds the tables' names."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._file_loader: Any = spec.loader

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._file_loader
        self._file_loader.exec_module(module)
        _add_table_names(module, module.__name__)
        if adapted := _ADAPTED.get(module.__name__):
            _add_members(getattr(module, adapted[0]), adapted[1])
        if module.__name__ == _STATE_VIEW:
            module.note_checks.append(_check_note)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file_loader, name)


def _alias_target(name: str) -> ModuleSpec | None:
    """The module that exists under a new path, if `name` is a moved package or lies in one."""
    _, package, *inside = name.split(".")
    new_package = MOVED.get(package)
    if not isinstance(new_package, str):
        return None
    new_name = ".".join(["anyzero", new_package, *inside])
    if inside and new_name.rpartition(".")[0] not in sys.modules:
        return None  # its parent, such as ops.adam, is not an alias but one of DeepSpeed's paths
    return find_spec(new_name)


def _table_spec(name: str) -> ModuleSpec:
    is_package = bool(_children(_path_of(name)))
    return ModuleSpec(name, _TableLoader(), origin="anyzero", is_package=is_package)  # type: ignore[arg-type]


def _has_table_names(name: str) -> bool:
    return bool(_old_names(name)) or _exists(_path_of(name))


def _add_table_names(module: ModuleType, name: str) -> None:
    if _has_table_names(name):
        vars(module).setdefault("__getattr__", partial(look_up_missing, name))


def _add_members(kind: Any, adapter: str) -> None:
    """The class's own `__getattr__` goes first, so a model's attribute is never hidden."""
    own = getattr(kind, "__getattr__", object.__getattribute__)

    def __getattr__(self: object, name: str) -> Any:
        try:
            return own(self, name)
        except AttributeError:
            if name.startswith("__"):
                raise
            return getattr(import_module("anyzero.compat.members"), adapter)(self, name)

    kind.__getattr__ = __getattr__


def _check_note(key: object) -> None:
    import_module("anyzero.compat.offloading").refuse_offload_buffer(key)


def look_up_missing(module: str, name: str) -> Any:
    """The `__getattr__` of a module that has a file, and so has its own `__all__` or none."""
    if name.startswith("__"):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return look_up(module, name)


def look_up(module: str, name: str) -> Any:
    path = _path_of(module)
    if name == "__all__":
        return sorted(_exported(path))
    if not name.startswith("__"):
        if source := _old_names(module).get(name) or _exported(path).get(name):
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
    return sorted({*_old_names(module), *_exported(path), *_not_built(path), *_children(path)})


def _path_of(module: str) -> str:
    """The module's key in DeepSpeed's tables."""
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
    return _sources(EXPORTS.get(path, {}))


def _old_names(module: str) -> dict[str, tuple[str, str]]:
    package, _, path = module.partition(".")
    homes = MOVED.get(path)
    return _sources(homes) if package == "anyzero" and isinstance(homes, dict) else {}


def _sources(homes: dict[str, str]) -> dict[str, tuple[str, str]]:
    """Each name of an entry, with the module that has the object and its name there."""
    found = {}
    for inner, names in homes.items():
        home = f"anyzero.{inner}"
        listed = import_module(home).__all__ if names == "*" else names.split()
        for name in listed:
            theirs, _, ours = name.partition("=")
            found[theirs] = home, ours or theirs
    return found


def _not_built(path: str) -> dict[str, str]:
    return {name: why for why, names in NOT_BUILT.get(path, {}).items() for name in names.split()}


@cache
def _stand_in(name: str, reason: str) -> type:
    """A class, so that annotations, subclasses and `isinstance` work until it is used."""
    from anyzero.errors import AnyzeroError

    class NotBuilt(type):
        """The metaclass of a stand-in, which refuses to be called or asked for a member."""

        def __call__(cls, /, *args: Any, **kwargs: Any) -> NoReturn:
            raise AnyzeroError(f"anyzero has no {name}. {reason}")

        def __getattr__(cls, attribute: str) -> NoReturn:
            raise AttributeError(f"anyzero has no {name}, and so no {attribute}. {reason}")

    return NotBuilt(name, (), {"__doc__": reason})
