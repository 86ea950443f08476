"""Multiply each expert's rows by that expert's matrix."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from anyzero.hal.accelerator import get_accelerator, get_host_accelerator
from anyzero.parallel.experts.dispatch import Arrivals

_ALIGNMENT = 16  # bytes, of the rows that torch's grouped product reads and writes


def grouped_linear(
    rows: torch.Tensor,
    weights: torch.Tensor,
    arrivals: Arrivals,
    *,
    is_transposed: bool,
    may_use_kernel: bool,
) -> torch.Tensor:
    """`weights` is [experts, out, in], or [experts, in, out] if it `is_transposed`."""
    device_type = rows.device.type
    is_cast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(
        device_type
    )
    if is_cast and weights.dtype != torch.float64:
        weights = weights.to(torch.get_autocast_dtype(device_type))
    rows = rows.to(weights.dtype).contiguous()
    if may_use_kernel and _kernel_takes(rows, weights):
        matrices = weights if is_transposed else weights.mT
        return torch.nn.functional.grouped_mm(rows, matrices, offs=arrivals.ends)
    result: torch.Tensor = _Products.apply(rows, weights, arrivals.counts, is_transposed)  # type: ignore[no-untyped-call]
    return result


def _kernel_takes(rows: torch.Tensor, weights: torch.Tensor) -> bool:
    if not (len(rows) and get_accelerator().has_grouped_mm(weights.dtype)):
        return False
    lengths = *weights.shape[1:], int(weights.storage_offset()), int(rows.storage_offset())
    is_aligned = not any(length * weights.itemsize % _ALIGNMENT for length in lengths)
    return is_aligned and weights.is_contiguous()


class _Products(torch.autograd.Function):
    """One product for each expert. Each writes into its place, so nothing is joined afterwards."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, weights: torch.Tensor, counts: list[int], is_transposed: bool
    ) -> torch.Tensor:
        ctx.counts, ctx.is_transposed = counts, is_transposed
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights)
        return _multiply(rows, weights if is_transposed else weights.mT, counts)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (rows, weights), counts, gradient = ctx.saved_tensors, ctx.counts, gradient.contiguous()
        of_rows = of_weights = None
        if ctx.needs_input_grad[0]:
            of_rows = _multiply(gradient, weights.mT if ctx.is_transposed else weights, counts)
        if ctx.needs_input_grad[1]:
            of_weights = _new_gradient(weights)
            left, right = (rows, gradient) if ctx.is_transposed else (gradient, rows)
            parts = _split(left, counts), _split(right, counts), of_weights.unbind()
            for lefts, rights, total in zip(*parts, strict=True):
                if len(lefts):
                    torch.mm(lefts.T, rights, out=total)
                else:
                    total.zero_()
        return of_rows, of_weights, None, None


def _new_gradient(weights: torch.Tensor) -> torch.Tensor:
    """The host's backend gives it huge pages. Ordinary ones take longer to get than to fill."""
    gradient = weights.new_empty(weights.shape)
    if gradient.is_cpu and gradient.numel():
        pool = get_host_accelerator().create_storage_pool()
        pool.discard(gradient.untyped_storage())
        pool.allocate(gradient.untyped_storage(), gradient.nbytes)
    return gradient


def _multiply(rows: torch.Tensor, matrices: torch.Tensor, counts: list[int]) -> torch.Tensor:
    results = rows.new_empty(len(rows), matrices.shape[2])
    parts = zip(_split(rows, counts), _split(results, counts), strict=True)
    for expert, (inputs, outputs) in enumerate(parts):
        if len(inputs):
            torch.mm(inputs, matrices[expert], out=outputs)
    return results


def _split(rows: torch.Tensor, counts: list[int]) -> tuple[torch.Tensor, ...]:
    return tuple(rows.split_with_sizes(counts)) if counts else ()
