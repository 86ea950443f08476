"""What layers do with an encoded weight, in less memory than a decoded copy of it would take."""

from typing import Any

import torch
import torch.nn.functional as F

from anyzero.zero.offload.arrays import EncodedArray
from anyzero.zero.records import decode


def look_up(indexes: torch.Tensor, array: EncodedArray, shape: torch.Size) -> torch.Tensor:
    """An embedding's rows, each of which is a run of whole blocks. No other row is decoded."""
    rows, width = shape
    records = F.embedding(indexes, array.records[:].view(rows, -1)).view(-1)
    values = decode(records, array.format, indexes.numel() * width, array.dtype)
    return values.view(*indexes.shape, width)


class Product(torch.autograd.Function):
    """A layer's product with its weight, which backward decodes again instead of keeping it."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Any, bias: Any, array: EncodedArray, shape: torch.Size, is_linear: bool
    ) -> Any:
        ctx.weight = array, shape, is_linear
        return F.linear(inputs, _matrix(*ctx.weight), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        for_inputs, for_bias = ctx.needs_input_grad[:2]
        return (
            gradient @ _matrix(*ctx.weight).to(gradient.dtype) if for_inputs else None,
            gradient.reshape(-1, gradient.shape[-1]).sum(0) if for_bias else None,
            *[None] * 3,
        )


def _matrix(array: EncodedArray, shape: torch.Size, is_linear: bool) -> torch.Tensor:
    """With a row for each output."""
    values = array[: shape.numel()].view(shape)
    return values if is_linear else values.T
