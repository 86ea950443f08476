"""The block codec in torch's own operators, for any device. It never waits for the device."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from anyzero.hal.ops.codec import ELEMENTS, SCALE_BYTES, BlockFormat, CodecOp, Element, Noise

_CHUNK = 1 << 20
"""How many values are worked on at once, which bounds the memory of the steps in between."""

_HIGHEST_PEAK = float.fromhex("0x1.ffffep127")
"""Just under fp32's largest, so that the largest code times the scale cannot overflow."""


class ReferenceCodec(CodecOp):
    """The codec's torch reference."""

    @torch.no_grad()
    def run_encode(
        self, values: torch.Tensor, encoded: torch.Tensor, format: BlockFormat, noise: Noise | None
    ) -> None:
        element = ELEMENTS[format.element]
        for start, chunk, records in _chunks(values, encoded, format):
            blocks = F.pad(chunk.float(), (0, -len(chunk) % format.block_size))
            blocks = blocks.view(-1, format.block_size)
            scales = _scales(blocks, element, is_stochastic=noise is not None)
            shifts: torch.Tensor | float = 0.0
            if noise is not None:
                later = noise._replace(offset=noise.offset + start)
                shifts = dither(later, blocks.numel(), blocks.device).view_as(blocks)
            codes = _codes(blocks, scales, shifts, element)
            records[:, :-SCALE_BYTES] = _pack(codes, element.bits)
            records[:, -SCALE_BYTES:] = scales.view(torch.uint8)

    @torch.no_grad()
    def run_decode(
        self,
        encoded: torch.Tensor,
        values: torch.Tensor,
        format: BlockFormat,
        factor: float,
        add: bool,
    ) -> None:
        element = ELEMENTS[format.element]
        for _, chunk, records in _chunks(values, encoded, format):
            scales = records[:, -SCALE_BYTES:].flatten().clone().view(torch.float32)
            codes = _unpack(records[:, :-SCALE_BYTES], element.bits)
            decoded = (_values(codes, element) * (scales[:, None] * factor)).view(-1)[: len(chunk)]
            chunk.copy_(decoded + chunk if add else decoded)


def noise_words(noise: Noise, count: int, device: torch.device) -> torch.Tensor:
    """32 random bits for each of so many values, as int32, whose products wrap around."""
    words = torch.arange(count, dtype=torch.int32, device=device) + _signed(noise.offset)
    words = words * _signed(0x9E3779B9) ^ _signed(noise.key)
    words = (words ^ words >> 16 & 0xFFFF) * 0x7FEB352D
    words = (words ^ words >> 15 & 0x1FFFF) * _signed(0x846CA68B)
    return words ^ words >> 16 & 0xFFFF


def dither(noise: Noise, count: int, device: torch.device) -> torch.Tensor:
    """Uniform between -0.5 and 0.5. Added before rounding to the nearest, it makes that random."""
    return ((noise_words(noise, count, device) & 0x7FFF) + 0.5) / 0x8000 - 0.5


def _signed(word: int) -> int:
    return (word + (1 << 31)) % (1 << 32) - (1 << 31)


def _chunks(
    values: torch.Tensor, encoded: torch.Tensor, format: BlockFormat
) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """The position, the values and the records, a row each, of every chunk."""
    blocks = _CHUNK // format.block_size
    length = blocks * format.block_size
    records = encoded.view(-1, format.block_bytes).split(blocks)
    starts = range(0, values.numel(), length)
    return zip(starts, values.detach().view(-1).split(length), records, strict=True)


def _scales(blocks: torch.Tensor, element: Element, is_stochastic: bool) -> torch.Tensor:
    magnitudes = blocks.abs()
    peaks = magnitudes.amax(1, keepdim=True)
    if element.bits == 1 and not is_stochastic:
        means = magnitudes.sum(1, keepdim=True) / (blocks != 0).sum(1, keepdim=True)
        peaks = torch.where(means < peaks, means, peaks)  # the sum may have overflowed
    peaks = torch.where(peaks.isfinite(), peaks.clamp(max=_HIGHEST_PEAK), peaks)
    scales = peaks / torch.full_like(peaks, element.largest)  # by a number, it may multiply
    return scales.masked_fill(scales < torch.finfo(torch.float32).tiny, 0)


def _codes(
    blocks: torch.Tensor, scales: torch.Tensor, shifts: torch.Tensor | float, element: Element
) -> torch.Tensor:
    magnitudes = blocks.abs() * scales.reciprocal().masked_fill(scales == 0, 0)
    # An infinity times the inverse of its scale is a NaN, which this makes the largest code.
    magnitudes = torch.where(magnitudes < element.largest, magnitudes, element.largest)
    is_negative = blocks.view(torch.int32) < 0
    if not element.exponent_bits:
        signed = torch.where(is_negative, -magnitudes, magnitudes)
        if element.bits == 1:
            return (signed + 2 * shifts < 0).int()
        return (signed + shifts).round().int() & (1 << element.bits) - 1
    mantissa_bits, lowest = _float_shape(element)
    exponents = ((magnitudes.view(torch.int32) >> 23) - 127).clamp(min=lowest)
    steps = (magnitudes * _power_of_two(mantissa_bits - exponents) + shifts).round().int()
    return (exponents - lowest << mantissa_bits) + steps | is_negative.int() << element.bits - 1


def _values(codes: torch.Tensor, element: Element) -> torch.Tensor:
    if element.bits == 1:
        return 1.0 - 2 * codes.float()
    sign = 1 << element.bits - 1
    if not element.exponent_bits:
        return ((codes ^ sign) - sign).float()
    mantissa_bits, lowest = _float_shape(element)
    unsigned = codes & sign - 1
    above_lowest = ((unsigned >> mantissa_bits) - 1).clamp(min=0)
    steps = unsigned - (above_lowest << mantissa_bits)
    magnitudes = steps * _power_of_two(above_lowest + lowest - mantissa_bits)
    return torch.where(codes >= sign, -magnitudes, magnitudes)


def _float_shape(element: Element) -> tuple[int, int]:
    """The mantissa's width, and the exponent of the smallest normal value."""
    return element.bits - 1 - element.exponent_bits, 2 - (1 << element.exponent_bits - 1)


def _power_of_two(exponents: torch.Tensor) -> torch.Tensor:
    return (exponents + 127 << 23).view(torch.float32)


def _pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Codes lie end to end in each row, the first in the lowest bits of the first byte."""
    return _regroup(codes, bits, 8).to(torch.uint8)


def _unpack(rows: torch.Tensor, bits: int) -> torch.Tensor:
    return _regroup(rows.int(), 8, bits)


def _regroup(fields: torch.Tensor, width: int, new_width: int) -> torch.Tensor:
    """Read each row of bit fields as fields of another width."""
    if width == new_width:
        return fields
    word = math.lcm(width, new_width)

    def places(step: int) -> torch.Tensor:
        return torch.arange(0, word, step, dtype=torch.int32, device=fields.device)

    words = (fields.reshape(-1, word // width) << places(width)).sum(1, True, dtype=torch.int32)
    return (words >> places(new_width) & (1 << new_width) - 1).view(len(fields), -1)
