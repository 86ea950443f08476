"""The narrow step in plain torch: widen a piece, run the backend's fp32 op on it, and round again.

So a backend whose ops know only fp32 gets narrow state too. It never waits for the device.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyzero.hal.ops.codec import ELEMENTS, SCALE_BYTES, BlockFormat, Noise
from anyzero.hal.ops.codec_reference import ReferenceCodec, noise_words
from anyzero.hal.ops.interface import Chunk, StepControl, StepOp
from anyzero.hal.ops.narrow import (
    SQUARED_STATE,
    STATE_BLOCK,
    NarrowStepOp,
    NoiseOffsets,
    state_format,
)
from anyzero.hal.ops.reference import PIECE

_SMALLEST_NORMAL_FP16 = 2.0**-14
_LOWEST_SCALE = 17
"""As a biased exponent. Times any code it is still a normal number, which bf16 holds exactly."""
_HALF = -(1 << 31)
"""The word of noise that makes rounding go to the nearest."""


class ReferenceNarrowStep(NarrowStepOp):
    """The narrow step's torch reference."""

    @torch.no_grad()
    def run(
        self,
        step: StepOp[Any],
        chunk: Chunk,
        control: StepControl,
        groups: Sequence[Any],
        offsets: NoiseOffsets,
        key: int,
    ) -> None:
        live = (control.steps.view(-1) > 0) & ~control.skip.view(())
        formats = [state_format(name) for name in step.state_names]
        for start in range(0, chunk.master.numel(), PIECE):
            piece = _part_of(chunk, slice(start, min(start + PIECE, chunk.master.numel())))
            wide = Chunk(
                master=piece.master.float(),
                gradient=piece.gradient,
                state=list(map(_widened, piece.state, formats)),
                offset=piece.offset,
            )
            step(wide, control, groups)
            for index, span, _ in control.segments.within(piece.offset, len(piece.master)):
                noise = Noise(key, piece.offset + span.start + offsets.values[index])
                results = _rounded(_part_of(wide, span), _part_of(piece, span), formats, noise)
                for old, new in results:  # selecting, not branching, so the host never waits
                    torch.where(live[index], new, old, out=old)


def encode_state(values: Tensor, format: BlockFormat, noise: Tensor | None = None) -> Tensor:
    """Flat values as records of 8-bit state. Without `noise`, each goes to the nearest code.

    Values that were decoded from such records, in the same blocks, come out unchanged.
    """
    element, padding = ELEMENTS[format.element], (0, -len(values) % STATE_BLOCK)
    blocks = F.pad(values.float(), padding).view(-1, STATE_BLOCK)
    peaks = (blocks.view(torch.int32) & 0x7FFFFFFF).amax(1, keepdim=True)
    # The scale puts the largest value in the highest octave whose top is a code.
    top = int(element.largest).bit_length() - 1
    exponents = ((peaks - 1 >> 23) + 1 - top).clamp(min=_LOWEST_SCALE)
    scales = (exponents << 23).view(torch.float32).masked_fill(peaks >= 0x7F800000, torch.nan)
    mantissa_bits, bias = 7 - element.exponent_bits, (1 << element.exponent_bits - 1) - 1
    sizes, smallest_normal = blocks.abs() * scales.reciprocal(), 2.0 ** (1 - bias)
    if format == SQUARED_STATE:  # the step divides by its root, so it must not vanish
        sizes = sizes.clamp(min=smallest_normal)
    else:
        sizes = _lift_subnormals(sizes, smallest_normal)
    words = _HALF if noise is None else F.pad(noise, padding).view_as(blocks)
    codes = _with_noise(sizes, words, mantissa_bits) >> 23 - mantissa_bits
    codes -= 127 - bias << mantissa_bits
    if format == SQUARED_STATE:
        codes *= blocks > 0
    else:
        codes |= blocks.view(torch.int32) >> 24 & 0x80
    scale_bytes = scales.view(torch.uint8).view(-1, SCALE_BYTES)
    return torch.cat([(codes & 0xFF).to(torch.uint8), scale_bytes], 1).view(-1)


def _part_of(chunk: Chunk, span: slice) -> Chunk:
    def part(tensor: Tensor) -> Tensor:
        if tensor.dtype != torch.uint8:
            return tensor.view(-1)[span]
        return tensor.view(-1)[SQUARED_STATE.nbytes(span.start) : SQUARED_STATE.nbytes(span.stop)]

    return Chunk(
        master=part(chunk.master),
        gradient=part(chunk.gradient),
        state=list(map(part, chunk.state)),
        weights=None if chunk.weights is None else part(chunk.weights),
        offset=chunk.offset + span.start,
    )


def _widened(state: Tensor, format: BlockFormat) -> Tensor:
    if state.dtype != torch.uint8:
        return state.float()
    values = state.new_empty(len(state) // format.block_bytes * STATE_BLOCK, dtype=torch.float32)
    ReferenceCodec().decode(state, values, format)
    return values


def _rounded(
    wide: Chunk, narrow: Chunk, formats: Sequence[BlockFormat], noise: Noise
) -> list[tuple[Tensor, Tensor]]:
    """Each of one segment's narrow tensors, with its new contents."""
    words = noise_words(noise, len(wide.master), wide.master.device)
    master = _round(wide.master, narrow.master.dtype, words << 16)
    results = [(narrow.master, master)]
    if narrow.weights is not None:
        results.append((narrow.weights, master.to(narrow.weights.dtype)))
    for old, values, format in zip(narrow.state, wide.state, formats, strict=False):
        if old.dtype == torch.uint8:
            results.append((old, encode_state(values, format, words)))
        else:
            results.append((old, _round(values, old.dtype, words)))
        words = words * 0x2C1B3C6D
    return results


def _round(values: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    if dtype == torch.float32:
        return values
    if dtype == torch.bfloat16:
        rounded = (_with_noise(values, noise, 7) & ~0xFFFF).view(torch.float32)
    else:
        sizes = _lift_subnormals(values.abs(), _SMALLEST_NORMAL_FP16)
        sizes = (_with_noise(sizes, noise, 10) & ~0x1FFF).view(torch.float32)
        sizes = torch.minimum(sizes, sizes + sizes - _SMALLEST_NORMAL_FP16)
        rounded = torch.where(values.view(torch.int32) < 0, -sizes, sizes)
    return torch.where(values.isnan(), values, rounded).to(dtype)


def _with_noise(values: Tensor, noise: Tensor | int, mantissa_bits: int) -> Tensor:
    """The values' bits, with the top of each word of noise added below the last bit to be kept."""
    dropped = 23 - mantissa_bits
    return values.view(torch.int32) + (noise >> 32 - dropped & (1 << dropped) - 1)


def _lift_subnormals(sizes: Tensor, smallest_normal: float) -> Tensor:
    """Subnormals are evenly spaced, so they are moved to the octave below the normal magnitudes."""
    return torch.maximum(sizes, sizes * 0.5 + smallest_normal / 2)
