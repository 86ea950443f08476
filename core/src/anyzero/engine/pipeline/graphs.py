"""The two ends of a piece of autograd's graph. Neither keeps its tensors' memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from anyzero.parallel.pipeline.stage import Tensors


def enter_graph(tensors: Tensors) -> tuple[Tensors, Tensors]:
    """Start a new graph at those that require gradients. Backward will fill in the second list.

    Unlike leaves, the new tensors may be changed in place, and are freed when nothing needs them.
    """
    entered, gradients = list(tensors), list[torch.Tensor | None]([None] * len(tensors))
    chosen = {i: t for i, t in enumerate(tensors) if t is not None and t.requires_grad}
    if chosen:
        anchor = next(iter(chosen.values())).new_empty(0).requires_grad_()
        aliases = _Entry.apply(anchor, chosen, gradients)  # type: ignore[no-untyped-call]
        for place, alias in zip(chosen, aliases, strict=True):
            entered[place] = alias
    return entered, gradients


def exits_of(tensors: Tensors) -> Sequence[GradientEdge | None]:
    """Where a backward from each tensor would begin, if it requires a gradient."""
    # A view's node owns the graph, which that of a custom function does not on older torch.
    return [
        get_gradient_edge(t.view_as(t)) if t is not None and t.requires_grad else None
        for t in tensors
    ]


class _Entry(torch.autograd.Function):
    """A graph's first node. Only its anchor is an input, so it leads to no earlier graph."""

    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor, chosen: dict[int, torch.Tensor], gradients: list[Any]
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.places, ctx.gradients = list(chosen), gradients
        return tuple(tensor.detach() for tensor in chosen.values())

    @staticmethod
    def backward(ctx: Any, *arrived: torch.Tensor | None) -> tuple[None, None, None]:
        for place, gradient in zip(ctx.places, arrived, strict=True):
            if gradient is not None:  # a reentrant checkpoint's own pass may have come before
                earlier = ctx.gradients[place]
                ctx.gradients[place] = gradient if earlier is None else earlier + gradient
        return None, None, None
