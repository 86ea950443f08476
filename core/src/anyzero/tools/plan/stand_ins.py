"""Stand-ins for what the meta device would run wrongly: fused attention, and routing to experts."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

NoteFlops = Callable[[float, torch.Tensor], None]
"""It is given the operations of one pass of an attention, and the queries."""


@contextmanager
def fused_attention(device_is_host: bool, note_flops: NoteFlops) -> Iterator[None]:
    """The meta device would keep every score, which a real one's fused kernel never makes.

    A torch function mode would not do, since it is off while backward recomputes.
    """
    plain = functional.scaled_dot_product_attention

    def attend(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, **more: Any
    ) -> Any:
        if device_is_host and dropout_p:  # the CPU's kernel has no dropout
            return plain(query, key, value, attn_mask, dropout_p, **more)
        bias = None if attn_mask is None else attn_mask.to(query.dtype)
        scores = query.shape[:-1].numel() * key.shape[-2] / (2 if more.get("is_causal") else 1)
        flops = 2 * scores * (query.shape[-1] + value.shape[-1])
        return _FusedAttention.apply(query, key, value, bias, flops, note_flops)  # type: ignore[no-untyped-call]

    functional.scaled_dot_product_attention = attend  # type: ignore[assignment]
    try:
        yield
    finally:
        functional.scaled_dot_product_attention = plain


class _FusedAttention(torch.autograd.Function):
    """The memory of a fused kernel: it keeps its inputs, its output and a number for each query."""

    @staticmethod
    def forward(
        ctx: Any, query: Any, key: Any, value: Any, bias: Any, flops: float, note_flops: NoteFlops
    ) -> Any:
        size, heads, length, _ = query.shape
        output = query.new_empty(size, length, heads, value.shape[-1]).transpose(1, 2)
        sums = query.new_empty(size, heads, length, dtype=torch.float32)
        ctx.save_for_backward(query, key, value, bias, output, sums)
        ctx.flops, ctx.note_flops = flops, note_flops
        note_flops(flops, query)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        inputs = ctx.saved_tensors[:4]
        ctx.note_flops(2.5 * ctx.flops, inputs[0])  # five products, where forward has two
        pairs = zip(inputs, ctx.needs_input_grad, strict=False)
        return *(torch.empty_like(x) if needed else None for x, needed in pairs), None, None


def is_stacked_experts(module: nn.Module) -> bool:
    """Whether it is transformers' module for all of a layer's experts."""
    return {"has_gate", "is_transposed"} <= vars(module).keys() and hasattr(module, "down_proj")


@contextmanager
def even_routing(model: nn.Module) -> Iterator[None]:
    """Tokens have no values here to be routed by, so the experts take equal shares of them."""
    with ExitStack() as undo:
        for module in filter(is_stacked_experts, model.modules()):
            vars(module)["forward"] = partial(_run_experts, module)
            undo.callback(vars(module).pop, "forward")
        yield


def _run_experts(module: Any, *args: torch.Tensor, **kwargs: torch.Tensor) -> torch.Tensor:
    tokens, choices, weights = (*args, *kwargs.values())

    def project(rows: torch.Tensor, stack: torch.Tensor) -> torch.Tensor:
        """One expert takes all the rows. The work is the same, and the stack gets a gradient."""
        return rows.to(stack.dtype) @ (stack[0] if module.is_transposed else stack[0].T)

    rows = tokens.repeat_interleave(choices.shape[-1], dim=0)
    if module.has_gate:
        hidden = module._apply_gate(project(rows, module.gate_up_proj))
    else:
        hidden = module.act_fn(project(rows, module.up_proj))
    results = project(hidden, module.down_proj).view(*choices.shape, -1)
    return (results * weights.unsqueeze(-1)).sum(-2).to(tokens.dtype)
