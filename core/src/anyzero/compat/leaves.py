"""Leaf modules, which DeepSpeed needs wherever ranks may take different paths.

Here they may do that anywhere, so the mark is kept for whoever asks, and has no effect.
"""

from collections.abc import Sequence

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


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if vars(module).get("_z3_leaf")]


def _mark(model: nn.Module, kinds: _Kinds, required: bool, is_leaf: bool) -> list[nn.Module]:
    found = [module for module in model.modules() if any(_is(module, kind) for kind in kinds)]
    if required and not found:
        raise ValueError(f"{type(model).__name__} has no module of the classes {list(kinds)}.")
    for module in found:
        vars(module)["_z3_leaf"] = is_leaf
    return found


def _is(module: nn.Module, kind: type | str) -> bool:
    if isinstance(kind, type):
        return isinstance(module, kind)
    own = type(module)
    return kind in (own.__name__, f"{own.__module__}.{own.__qualname__}")
