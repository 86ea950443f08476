"""Run a block's shared experts while its tokens are on their way to the routed ones."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from anyzero._torch_private import forward_hooks, version, view_base
from anyzero.parallel.experts.wrapping import wrap

_RESHAPES = ("ViewBackward0", "ReshapeAliasBackward0", "UnsafeViewBackward0")


class SharedExperts:
    """A module that the block calls on its own input, after the routed experts.

    It is run early, and the block's call then gets that result. A call on anything else is
    computed as usual, so a wrong guess costs only time.
    """

    def __init__(self, block: nn.Module, shared: nn.Module) -> None:
        self._module, self._forward = shared, shared.forward
        self._input: torch.Tensor | None = None
        """The block's, while it runs and has not called the shared experts."""
        self._conditions: object = None
        self._output: object = None
        wrap(block, self._around_block)
        wrap(shared, self._around_shared)

    @staticmethod
    def can_be(module: object) -> bool:
        """Whether it takes just one tensor, and its weights are read only by its children's calls.

        Its own call comes too late for ZeRO to make weights ready.
        """
        if not isinstance(module, nn.Module) or any(True for _ in module.parameters(recurse=False)):
            return False
        arguments = inspect.signature(module.forward).parameters.values()
        return [each.kind for each in arguments] == [inspect.Parameter.POSITIONAL_OR_KEYWORD]

    @property
    def are_due(self) -> bool:
        """They never are if a hook could change what they compute."""
        is_waiting = self._input is not None and self._output is None
        return is_waiting and not forward_hooks(self._module)

    def run_early(self) -> None:
        assert self._input is not None
        self._conditions, self._output = _conditions(self._input), self._forward(self._input)

    def _around_block(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        first = next(iter((*args, *kwargs.values())), None)
        self._input = first if isinstance(first, torch.Tensor) else None
        try:
            return forward(*args, **kwargs)
        finally:
            self._input = self._output = None

    def _around_shared(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given, output = self._input, self._output
        self._input = self._output = None
        if given is None or not isinstance(output, torch.Tensor):
            return forward(*args, **kwargs)
        if len(args) == 1 and not kwargs and _conditions(given) == self._conditions:
            if args[0] is given:
                return output
            if _has_same_rows(args[0], given) and output.shape == given.shape:
                return output.reshape(args[0].shape)
        return forward(*args, **kwargs)


def _conditions(x: torch.Tensor) -> object:
    """What else could change a result: edits to `x`, `no_grad` and autocast."""
    device = x.device.type
    is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    edits = 0 if x.is_inference() else version(x)
    return edits, torch.is_grad_enabled(), is_cast and torch.get_autocast_dtype(device)


def _has_same_rows(view: object, x: torch.Tensor) -> bool:
    """Whether it is a view of `x` with other leading dimensions."""
    if not isinstance(view, torch.Tensor) or (base := view_base(view)) is None:
        return False
    layouts = [(t.storage_offset(), t.numel(), t.shape[-1], t.requires_grad) for t in (view, x)]
    is_dense = view.is_contiguous() and x.is_contiguous()
    if not ((base is x or base is view_base(x)) and is_dense and layouts[0] == layouts[1]):
        return False
    # An autograd function that changes only the gradient returns a view too.
    is_recorded = x.requires_grad and torch.is_grad_enabled()
    return not is_recorded or _before_reshapes(view) == _before_reshapes(x)


def _before_reshapes(x: torch.Tensor) -> tuple[object, int]:
    """The place in autograd's graph to which the gradient of `x` goes unchanged."""
    node: Any
    node, output = get_gradient_edge(x)[:2]
    while node.name() in _RESHAPES:
        node, output = node.next_functions[0]
    return node, output
