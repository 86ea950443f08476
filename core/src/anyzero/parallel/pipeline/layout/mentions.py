"""Read from a forward's source which modules and weights it uses, and in what order.

Models often register their modules in another order than they call them, and planning has no batch
to try. A wrong guess cannot change a result: the first batch then raises, and names the module.
"""

import ast
import inspect
from collections.abc import Callable, Container, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn

Part = nn.Module | torch.Tensor

_READS_NO_VALUES = frozenset({"dtype", "device", "training", "config"})
_GIVES_ITEMS = frozenset({"values", "items", "children"})


class Mention(NamedTuple):
    """One place where the code uses a part."""

    part: Part
    loop: range | None
    """The lines of the outermost `for` loop that it is in."""


def mentions_in(module: nn.Module, opened: Container[nn.Module]) -> list[Mention]:
    """Those of the module's forward, and of the methods that it calls.

    A path such as `self.model.norm.weight` is followed for as long as its modules are `opened`.
    """
    return _read(module, "forward", type(module).__mro__, opened, callers=())


def _read(
    module: nn.Module,
    method: str,
    classes: Sequence[type],
    opened: Container[nn.Module],
    callers: tuple[ast.AST, ...],
) -> list[Mention]:
    at = next((at for at, kind in enumerate(classes) if method in vars(kind)), None)
    if at is None or classes[at] is nn.Module:
        return []
    function = vars(classes[at])[method]
    tree = _parse(function) if inspect.isfunction(function) else None
    if tree is None or tree in callers or not tree.args.args:
        return []
    reader = _Reader(module, classes[at + 1 :], opened, (*callers, tree))
    reader.variables[tree.args.args[0].arg] = module
    for statement in tree.body:
        reader.visit(statement)
    return reader.mentions


@cache
def _parse(function: Callable[..., Any]) -> ast.FunctionDef | None:
    try:
        source = inspect.getsource(function)
        module = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError):
        return None
    return next((node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)), None)


class _Reader(ast.NodeVisitor):
    """What visits one method's expressions in the order in which they run."""

    def __init__(
        self,
        module: nn.Module,
        bases: Sequence[type],
        opened: Container[nn.Module],
        callers: tuple[ast.AST, ...],
    ) -> None:
        self._module, self._bases, self._opened, self._callers = module, bases, opened, callers
        self.mentions: list[Mention] = []
        self.variables: dict[str, Part] = {}
        """What each stands for. A loop's variable stands for its whole list."""
        self._loop: range | None = None

    def visit_Call(self, node: ast.Call) -> None:
        for child in (*node.args, *node.keywords, node.func):
            self.visit(child)

    def visit_Assign(self, node: ast.Assign) -> None:
        self.visit(node.value)
        self._bind(node.targets[0], node.value)

    def visit_For(self, node: ast.For) -> None:
        outer = self._loop
        self._loop = outer or range(node.lineno, (node.end_lineno or node.lineno) + 1)
        self.visit(node.iter)
        self._bind(node.target, node.iter)
        for statement in (*node.body, *node.orelse):
            self.visit(statement)
        self._loop = outer

    def visit_Attribute(self, node: ast.Attribute | ast.Name) -> None:
        start, names = _path(node)
        if isinstance(start, ast.Call) and getattr(start.func, "id", "") == "super":
            self._add(_read(self._module, names[0], self._bases, self._opened, self._callers))
        elif not isinstance(start, ast.Name):
            self.visit(start)
        elif start.id in self.variables and _READS_NO_VALUES.isdisjoint(names):
            part, rest = self._follow(self.variables[start.id], names)
            if rest and isinstance(part, nn.Module) and self._is_read_into(part, rest[0]):
                self._add(_read(part, rest[0], type(part).__mro__, self._opened, self._callers))
            elif part is not self._module:
                self._add([Mention(part, None)])

    visit_Name = visit_Attribute

    def _is_read_into(self, module: nn.Module, name: str) -> bool:
        """Whether the name is one of an opened module's own attributes, and not a use of it."""
        is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
        return module is self._module or (
            module in self._opened and name != "forward" and not is_list
        )

    def _follow(self, part: Part, names: list[str]) -> tuple[Part, list[str]]:
        """Properties are not run, since they may do anything."""
        while names and isinstance(part, nn.Module) and part in self._opened:
            try:
                part, names = nn.Module.__getattr__(part, names[0]), names[1:]
            except AttributeError:
                break
        return part, names

    def _bind(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Call):
            function = getattr(value.func, "id", getattr(value.func, "attr", ""))
            sources: dict[str, list[ast.expr]]
            sources = {"zip": value.args, "enumerate": value.args[:1], "items": [value]}
            for pair in zip(target.elts[::-1], sources.get(function, [])[::-1], strict=False):
                self._bind(*pair)
        elif isinstance(target, ast.Name):
            if getattr(getattr(value, "func", None), "attr", "") in _GIVES_ITEMS:
                value = value.func.value  # type: ignore[attr-defined]
            start, names = _path(value.value if isinstance(value, ast.Subscript) else value)
            known = self.variables.get(getattr(start, "id", ""))
            self.variables.pop(target.id, None)
            if known is not None:
                part, rest = self._follow(known, names)
                if isinstance(part, nn.Module) and not rest:
                    self.variables[target.id] = part

    def _add(self, mentions: list[Mention]) -> None:
        self.mentions += [Mention(part, self._loop or loop) for part, loop in mentions]


def _path(node: ast.expr) -> tuple[ast.expr, list[str]]:
    """`a.b.c` as `a`, and the names after it."""
    names: list[str] = []
    while isinstance(node, ast.Attribute):
        names.insert(0, node.attr)
        node = node.value
    return node, names
