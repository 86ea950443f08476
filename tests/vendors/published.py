"""Compare a stand-in with a vendor's Python source, which is parsed and never run."""

import ast
import os
from pathlib import Path

import pytest

from tests.vendors.stand_in import parameters_of, public_names


def checkout_named_by(variable):
    if variable not in os.environ:
        pytest.skip(f"{variable} does not name a checkout of the vendor's source")
    return Path(os.environ[variable])


def definitions(*sources):
    """The node that binds each name at the top of these files."""
    return _bound_in(node for source in sources for node in ast.parse(source).body)


def members_of(class_node):
    return _bound_in(class_node.body)


def departures_from(published, stand_in, submodules=()):
    """The stand-in's names that are not published, and its signatures that differ."""
    found = []
    for name in set(public_names(stand_in)) - set(submodules):
        ours, node = getattr(stand_in, name), published.get(name)
        if node is None:
            found.append(f"{name} is not the vendor's")
        elif callable(ours) and parameters_of(ours) != (wanted := _parameters(node)):
            found.append(f"{name} takes {parameters_of(ours)}, and the vendor's takes {wanted}")
    return sorted(found)


def _bound_in(nodes):
    bound = {}
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            bound[node.name] = node
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            bound[node.target.id] = node
    return bound


def _parameters(node):
    if isinstance(node, ast.ClassDef):
        members = members_of(node)
        constructor = members.get("__new__") or members.get("__init__")
        return _parameters(constructor)[1:] if constructor else []
    given = node.args
    required = len(given.args) - len(given.defaults)
    found = [(a.arg, "POSITIONAL_OR_KEYWORD", i >= required) for i, a in enumerate(given.args)]
    found += [(given.vararg.arg, "VAR_POSITIONAL", False)] if given.vararg else []
    for argument, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
        found.append((argument.arg, "KEYWORD_ONLY", default is not None))
    return found + ([(given.kwarg.arg, "VAR_KEYWORD", False)] if given.kwarg else [])
