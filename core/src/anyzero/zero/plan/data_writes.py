"""Tell which code may write weights through `.data`, which torch's version counters miss.

Comparing the weights after every call would cost about as much as gathering them.
"""

from collections.abc import Iterator
from functools import partial
from inspect import unwrap
from types import CodeType

from torch import nn


def mentions_data(function: object) -> bool:
    return "data" in _names_in(function)


def may_write_data(module: nn.Module) -> bool:
    """Whether its forward may, or that of a module inside it."""
    return any(map(_forward_mentions_data, {type(inner) for inner in module.modules()}))


def _forward_mentions_data(kind: type[nn.Module]) -> bool:
    """Whether its forward does, or one of its own methods that forward calls."""
    names = ["forward"]
    for name in names:
        for owner in kind.__mro__[: kind.__mro__.index(nn.Module)]:
            names += _names_in(vars(owner).get(name)).difference(names)
    return "data" in names


def _names_in(function: object) -> set[str]:
    function = function.func if isinstance(function, partial) else function
    code = getattr(unwrap(function), "__code__", None) if callable(function) else None
    return set(_names_in_code(code)) if isinstance(code, CodeType) else set()


def _names_in_code(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in_code(constant)
