"""Leaf modules, which DeepSpeed needs wherever ranks may take different paths.

Here they may do that anywhere, so the mark is kept for whoever asks, and has no effect.
"""

from collections.abc import Callable, Sequence

from torch import nn

_Kinds = Sequence[type | str]


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: _Kinds, raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _mark(model, leaf_module_classes, raise_if_not_found, is_leaf=True)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: _Kinds, raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _mark(model, leaf_module_classes, raise_if_not_found, is_leaf=False)


def set_z3_leaf_modules_by_name(
    model: nn.Module,
    module_names: Sequence[str],
    flag: bool = True,
    raise_if_not_found: bool = True,
) -> tuple[list[nn.Module], list[str]]:
    """Return the modules that were found, and the names that were not."""
    return _mark_named(model, module_names, str.__eq__, flag, raise_if_not_found)


def set_z3_leaf_modules_by_suffix(
    model: nn.Module,
    module_name_suffixes: Sequence[str],
    flag: bool = True,
    raise_if_not_found: bool = True,
) -> tuple[list[nn.Module], list[str]]:
    """Return the modules that were found, and the suffixes that were not."""
    return _mark_named(model, module_name_suffixes, str.endswith, flag, raise_if_not_found)


def set_z3_leaf_module(model: nn.Module, flag: bool) -> None:
    vars(model)["_z3_leaf"] = flag


def z3_leaf_module(model: nn.Module) -> bool:
    return bool(vars(model).get("_z3_leaf"))


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return list(filter(z3_leaf_module, model.modules()))


def _mark(model: nn.Module, kinds: _Kinds, required: bool, is_leaf: bool) -> list[nn.Module]:
    found = [module for module in model.modules() if any(_is(module, kind) for kind in kinds)]
    if required and not found:
        raise ValueError(f"{type(model).__name__} has no module of the classes {list(kinds)}.")
    for module in found:
        set_z3_leaf_module(module, is_leaf)
    return found


def _mark_named(
    model: nn.Module,
    patterns: Sequence[str],
    matches: Callable[[str, str], bool],
    is_leaf: bool,
    required: bool,
) -> tuple[list[nn.Module], list[str]]:
    modules = dict(model.named_modules())
    names = {pattern: [name for name in modules if matches(name, pattern)] for pattern in patterns}
    missing = [pattern for pattern in patterns if not names[pattern]]
    if required and missing:
        raise ValueError(f"{type(model).__name__} has no module whose name matches {missing}.")
    found = list(dict.fromkeys(modules[name] for each in names.values() for name in each))
    for module in found:
        set_z3_leaf_module(module, is_leaf)
    return found, missing


def _is(module: nn.Module, kind: type | str) -> bool:
    if isinstance(kind, type):
        return isinstance(module, kind)
    own = type(module)
    return kind in (own.__name__, f"{own.__module__}.{own.__qualname__}")
