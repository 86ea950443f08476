"""Turn tensors into the block codec's records and back, on whichever device they are."""

from functools import cache

import torch

from anyzero.errors import warn
from anyzero.hal.accelerator import Accelerator, get_accelerator, get_host_accelerator
from anyzero.hal.accelerator.interface import builder_for
from anyzero.hal.ops import CodecBuilder
from anyzero.hal.ops.codec import BlockFormat, CodecOp


@cache
def codec_of(accelerator: Accelerator) -> CodecOp:
    builder = builder_for(accelerator, CodecBuilder)
    if reason := builder.incompatibility():
        warn(f"Using the slower torch reference ops for the codec: {reason}")
    return builder.load()


def codec_for(tensor: torch.Tensor) -> CodecOp:
    return codec_of(get_host_accelerator() if tensor.is_cpu else get_accelerator())


def encode(values: torch.Tensor, format: BlockFormat) -> torch.Tensor:
    """New records for the values, flattened and rounded to the nearest codes."""
    records = torch.empty(format.nbytes(values.numel()), dtype=torch.uint8, device=values.device)
    if not values.is_meta:
        codec_for(values).encode(values.detach().contiguous().view(-1), records, format)
    return records


def decode(
    records: torch.Tensor, format: BlockFormat, count: int, dtype: torch.dtype
) -> torch.Tensor:
    """A new, flat tensor with the `count` values that the records hold."""
    values = torch.empty(count, dtype=dtype, device=records.device)
    if not records.is_meta:
        codec_for(records).decode(records, values, format)
    return values


def records_around(span: slice, format: BlockFormat) -> slice:
    """The bytes of the records that hold a span of values."""
    return slice(span.start // format.block_size * format.block_bytes, format.nbytes(span.stop))


def decode_span(
    records: torch.Tensor, format: BlockFormat, span: slice, dtype: torch.dtype
) -> torch.Tensor:
    """The span's values, from the `records_around` it."""
    skipped = span.start % format.block_size
    return decode(records, format, skipped + span.stop - span.start, dtype)[skipped:]
