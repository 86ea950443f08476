"""Functions and members as text. With no annotations, every Python and torch gives the same."""

import ast
import enum
import inspect
import sys
from functools import cache
from pathlib import PurePath

import torch

from tests.surface.decisions import DESPITE_THE_UNDERSCORE


class _Verbatim(str):
    __repr__ = str.__str__


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return f"def{inspect.Signature([*map(_without_annotation, parameters)])}"


def spelled(value):
    if isinstance(value, enum.Enum | torch.distributed.ReduceOp.RedOpType):
        return value.name
    if isinstance(value, PurePath):
        return repr(str(value))
    return repr(value) if is_plain(value) else "..."


def is_plain(value):
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or isinstance(value, str | int | float | torch.dtype)


def package_of(value):
    return (getattr(value, "__module__", None) or "").partition(".")[0]


@cache
def members_of(kind):
    """Those that anyzero defines, in the class or in any of its bases."""
    found = {}
    for base in reversed(kind.__mro__):
        if package_of(base) == "anyzero":
            found |= dict.fromkeys(_attributes_of(base), "attribute")
            for name, value in vars(base).items():
                if package_of(value) not in ("torch", "typing"):  # both put methods into classes
                    found[name] = _member(value)
    return {n: what for n, what in found.items() if n in DESPITE_THE_UNDERSCORE or n[0] != "_"}


def _without_annotation(parameter):
    if parameter.default is not parameter.empty:
        parameter = parameter.replace(default=_Verbatim(spelled(parameter.default)))
    return parameter.replace(annotation=parameter.empty)


def _attributes_of(kind):
    yield from inspect.get_annotations(kind)
    module = ast.parse(inspect.getsource(sys.modules[kind.__module__]))
    definition = next(node for node in module.body if getattr(node, "name", "") == kind.__name__)
    for node in ast.walk(definition):
        match node:
            case ast.Attribute(value=ast.Name("self"), ctx=ast.Store()):
                yield node.attr


def _member(value):
    function = getattr(value, "__func__", value)
    words = ["abstract"] if getattr(value, "__isabstractmethod__", False) else []
    if isinstance(value, classmethod):
        words.append("classmethod")
    return " ".join([*words, signature(function) if inspect.isfunction(function) else "attribute"])
