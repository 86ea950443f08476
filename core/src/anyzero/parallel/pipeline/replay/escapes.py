"""Notice a layer that hands a tensor to the loss by a way that no trail can follow.

A global list of balancing losses is one, and a hook's dict of features is another. The last stage
would find only its own tensors there, and train on the wrong loss without a word. So when a stage
ends, it searches all that the model's code can reach for tensors that this forward has made.
"""

import contextvars
import gc
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction

from anyzero._torch_private import next_node_number, node_number
from anyzero.errors import AnyzeroError
from anyzero.parallel.pipeline.replay.operations import is_ours
from anyzero.parallel.pipeline.replay.reach import is_library, variables_of_the_forward


class EscapeWatch:
    """What knows which layer made each autograd node of one forward."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._first_node = model, next_node_number()
        self._calls: list[tuple[str, range]] = []

    def note_call(self, layer: str, first_node: int) -> None:
        """The layer has returned, and its first autograd node had that number."""
        self._calls.append((layer, range(first_node, next_node_number())))

    def check(self, is_followed: Callable[[torch.Tensor], object]) -> None:
        """Raise if the model's code can reach a new tensor of which later stages know nothing."""
        variables = variables_of_the_forward().values()
        roots = [*self._model.modules(), *variables, contextvars.copy_context()]
        new = range(self._first_node, next_node_number())
        for tensor in _tensors_reached_from([*roots, *map(vars, self._model.modules())]):
            if tensor.grad_fn and node_number(tensor.grad_fn) in new and not is_followed(tensor):
                raise AnyzeroError(
                    f"{self._maker_of(node_number(tensor.grad_fn))} leaves a tensor that needs a "
                    "gradient where later stages cannot find it, such as in a global list or in a "
                    "hook's dict. Return the tensor, put it in a list that is passed as an "
                    "argument, or set it as the module's attribute. If it is only for logging, "
                    "detach it."
                )

    def _maker_of(self, node: int) -> str:
        for layer, nodes in self._calls:
            if node < nodes.stop:
                return layer if node in nodes else f"The code before {layer}"
        return f"The code after {self._calls[-1][0]}" if self._calls else "The forward"


def _tensors_reached_from(roots: list[Any]) -> Iterator[torch.Tensor]:
    seen: dict[int, Any] = {}
    while found := {id(item): item for item in roots if id(item) not in seen}:
        seen |= found
        yield from (item for item in found.values() if type(item) is torch.Tensor)
        inside = gc.get_referents(*filter(_is_searched, found.values()))
        roots = list(filter(gc.is_tracked, inside))


def _is_searched(item: Any) -> bool:
    kind = type(item)  # `isinstance` would run the code of lazy proxies
    if kind is dict or kind is list or kind is tuple:
        return True
    if issubclass(kind, ModuleType):
        return not is_library(object.__getattribute__(item, "__dict__").get("__name__"))
    if issubclass(kind, (type, FunctionType)):
        return not is_library(getattr(item, "__module__", None))
    return not (issubclass(kind, (torch.Tensor, BackwardCFunction, FrameType)) or is_ours(item))
