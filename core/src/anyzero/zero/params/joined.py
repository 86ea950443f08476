"""Split tensors that have the unsplit model's values for a while, as in `GatheredParameters`."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.modules.module import (
    register_module_forward_hook,
    register_module_forward_pre_hook,
)

from anyzero._torch_private import after_backward, map_tensors, never_compiled
from anyzero.errors import AnyzeroError
from anyzero.zero.params.boxes import Boxes
from anyzero.zero.params.placeholder import DATA
from anyzero.zero.params.write_tracker import WriteTracker

_joined: dict[int, "Joined"] = {}


class Joined:
    """One such tensor. It keeps the rank's box, which the model needs when it runs."""

    @torch.inference_mode(False)
    def __init__(self, tensor: torch.Tensor, boxes: Boxes, name: str) -> None:
        """The tensor must have all of its box. Collective."""
        self.tensor, self.boxes, self.name = tensor, boxes, name
        self.own: torch.Tensor = DATA.__get__(tensor)
        self._unsplit: torch.Tensor | None = None
        """Its unsplit values, while it is showing the box."""
        # While this lives, torch refuses a gradient that does not have the box's shape.
        self._edge = get_gradient_edge(tensor) if tensor.requires_grad else None
        DATA.__set__(tensor, boxes.join(self.own))
        self.writes = WriteTracker(tensor) if isinstance(tensor, nn.Parameter) else None
        """A buffer has none, and always counts as written."""
        self.was_written = False
        _joined[id(tensor)] = self

    @property
    def is_showing_box(self) -> bool:
        return self._unsplit is not None

    @property
    def misfit(self) -> str | None:
        """Why its values cannot be split again, if that is so."""
        if self.is_showing_box or self.tensor.shape == self.boxes.split.shape:
            return None
        return (
            f"{self.name} is split between ranks, so it cannot be given the shape "
            f"{tuple(self.tensor.shape)}. Resize it before initialize."
        )

    def take_from(self, rank: int) -> None:
        """Give it, and its box, the values that it has on that rank of the job. Collective."""
        transport = self.boxes.transport
        values = DATA.__get__(self.tensor).to(transport.device, self.own.dtype).contiguous()
        transport.broadcast(values, transport.mesh.everyone, rank)
        DATA.__set__(self.tensor, values)
        self._take_edits()

    def show_box(self) -> None:
        if self.is_showing_box:
            return
        unsplit = DATA.__get__(self.tensor)
        try:
            if self.writes is None or self.writes.was_written:
                self._take_edits()
        finally:
            self._unsplit = unsplit
            DATA.__set__(self.tensor, self.own)

    def show_unsplit(self) -> None:
        """A buffer stays a box, since the other ranks' forwards may have changed theirs."""
        if self._unsplit is not None and self.writes is not None:
            DATA.__set__(self.tensor, self._unsplit)
            self._unsplit = None

    def end(self) -> None:
        """Leave the tensor as its box, with any edits."""
        del _joined[id(self.tensor)]
        self.show_box()

    def _take_edits(self) -> None:
        if misfit := self.misfit:
            raise AnyzeroError(misfit)
        self.was_written = True
        with torch.inference_mode(self.own.is_inference()):
            self.own.copy_(self.boxes.own(DATA.__get__(self.tensor)))


def joined_of(tensor: torch.Tensor) -> Joined | None:
    return _joined.get(id(tensor))


def is_unsplit(tensor: torch.Tensor) -> bool:
    """Whether a split tensor has the unsplit model's values at this moment."""
    return (joined := joined_of(tensor)) is not None and not joined.is_showing_box


class BoxesWhileRunning:
    """What gives a model its boxes back for each forward and backward, until it is closed."""

    def __init__(self, model: nn.Module, joined: Iterable[Joined]) -> None:
        self._model, self._joined, self._depth = model, list(joined), 0
        # Hooks on each module would make a loop over the parameters take quadratic time.
        self._hooks = ExitStack()
        self._hooks.enter_context(register_module_forward_pre_hook(self._before_forward))
        self._hooks.enter_context(
            register_module_forward_hook(self._after_forward, always_call=True)
        )

    def close(self) -> None:
        self._hooks.close()
        self._depth = 1  # which it may be anyway, after Ctrl-C
        self._leave()
        self._joined = []

    @cached_property
    def _modules(self) -> set[nn.Module]:
        return set(self._model.modules())

    @never_compiled
    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        if module in self._modules:
            self._enter()

    @never_compiled
    def _after_forward(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if module in self._modules:
            self._leave()
            if not self._depth and torch.is_grad_enabled():
                map_tensors(self._await_backward, output)

    def _await_backward(self, output: torch.Tensor) -> torch.Tensor:
        if output.grad_fn is not None:
            output.register_hook(self._before_backward)
        return output

    def _before_backward(self, gradient: torch.Tensor) -> None:
        self._enter()
        after_backward(self._leave)

    def _enter(self) -> None:
        self._depth += 1
        for joined in self._joined if self._depth == 1 else ():
            joined.show_box()

    def _leave(self) -> None:
        self._depth = max(0, self._depth - 1)  # an earlier hook may have raised before ours ran
        for joined in () if self._depth else self._joined:
            joined.show_unsplit()
