"""Notice a layer that hands a tensor to the loss by a way that no trail can follow.

A global list of balancing losses is one. The last stage would find only its own in it, and train on
the wrong loss without a word. The search reads the whole heap, so a stage makes it only once.
"""

import gc
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

import torch

from anyzero._torch_private import next_node_number, node_number
from anyzero.errors import AnyzeroError
from anyzero.parallel.pipeline.replay.operations import is_ours

_AT_ONCE = 1024


class EscapeWatch:
    """A context around one forward. Python's youngest generation is then all that this has made."""

    def __init__(self) -> None:
        self._calls: list[tuple[str, range]] = []

    def __enter__(self) -> "EscapeWatch":
        self._was_collecting = gc.isenabled()
        gc.collect(0)
        gc.disable()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._was_collecting:
            gc.enable()

    def note_call(self, layer: str, first_node: int) -> None:
        """The layer has returned, and its first autograd node had that number."""
        self._calls.append((layer, range(first_node, next_node_number())))

    def check(self, is_followed: Callable[[torch.Tensor], object]) -> None:
        """Raise if a list, or an object that outlives the forward, has any other layer's tensor."""
        makers, young = self._unfollowed(is_followed)
        for holder, tensor in _references_to(makers.keys()) if makers else ():
            if (isinstance(holder, list) or id(holder) not in young) and not is_ours(holder):
                raise AnyzeroError(
                    f"{makers[tensor]} leaves a tensor that needs a gradient in a "
                    f"{type(holder).__name__} that it was not passed, where later stages cannot "
                    "find it. Return the tensor, put it in a list that is passed as an argument, "
                    "or set it as the module's attribute. If it is only for logging, detach it."
                )

    def _unfollowed(
        self, is_followed: Callable[[torch.Tensor], object]
    ) -> tuple[dict[int, str], set[int]]:
        """The layer that made each such tensor, and the young objects. Both are by their ids."""
        young, makers = gc.get_objects(0), {}
        for item in young:
            if type(item) is torch.Tensor and item.grad_fn and not is_followed(item):
                number = node_number(item.grad_fn)
                makers |= {id(item): layer for layer, nodes in self._calls if number in nodes}
        return makers, set(map(id, young))


def _references_to(ids: Any) -> Iterator[tuple[object, int]]:
    everything = gc.get_objects()
    for start in range(0, len(everything), _AT_ONCE):
        some = everything[start : start + _AT_ONCE]
        if not ids.isdisjoint(map(id, gc.get_referents(*some))):
            for holder in some:
                yield from ((holder, i) for i in ids & set(map(id, gc.get_referents(holder))))
