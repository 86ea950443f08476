"""Edges in autograd's graph that carry no values, so that backward runs alike on every rank."""

from collections.abc import Callable
from typing import Any

import torch


def tie(
    x: torch.Tensor, *earlier: torch.Tensor, on_backward: Callable[[], object] | None = None
) -> torch.Tensor:
    """`x`. A backward that comes to it calls `on_backward`, and goes on to `earlier` too."""
    tied: torch.Tensor = _Tie.apply(on_backward, x, *earlier)  # type: ignore[no-untyped-call]
    return tied


def anchor(x: torch.Tensor, weight: torch.Tensor, wants_zeros: Callable[[], bool]) -> torch.Tensor:
    """`x`. The weight gets its gradient only when backward comes back here.

    ZeRO reduces gradients as they come, so they must come in one order, whatever each rank did in
    between. If it `wants_zeros` by then, the weight has a gradient even if nothing used it.
    """
    anchored: torch.Tensor = _Anchor.apply(x, weight, wants_zeros)  # type: ignore[no-untyped-call]
    return anchored


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, on_backward: Any, x: torch.Tensor, *earlier: Any) -> torch.Tensor:
        ctx.on_backward, ctx.others = on_backward, len(earlier)
        # An activation checkpoint recomputes when a saved tensor is first read, and only as far as
        # the last that was saved. This one makes both the same on every rank.
        ctx.save_for_backward(x.new_empty(0))
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (_,) = ctx.saved_tensors
        if ctx.on_backward:
            ctx.on_backward()
        return None, gradient, *[None] * ctx.others


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, wants_zeros: Any) -> torch.Tensor:
        ctx.shape, ctx.dtype, ctx.wants_zeros = weight.shape, weight.dtype, wants_zeros
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if not (ctx.needs_input_grad[1] and ctx.wants_zeros()):
            return gradient, None, None
        return gradient, gradient.new_zeros((), dtype=ctx.dtype).expand(ctx.shape), None
