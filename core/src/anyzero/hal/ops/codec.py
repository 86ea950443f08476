"""The block codec: its formats, and what its op takes and does.

Values are cut into blocks. Each block becomes a record: a narrow code for each value, then one fp32
scale by which the codes' values are multiplied. Any run of whole records can be decoded alone.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch

from anyzero.hal.ops.checks import FLOATS, check_tensor
from anyzero.hal.ops.interface import Op

SCALE_BYTES = 4
BLOCK_MULTIPLE = 32
"""So many codes of any width fill whole 32-bit words, which keeps each scale aligned."""
LARGEST_BLOCK = 1 << 16


class Element(NamedTuple):
    """A kind of code."""

    bits: int
    largest: float
    """The largest value that a code stands for."""
    exponent_bits: int = 0
    """0 for an integer or a sign."""


ELEMENTS = {
    "int8": Element(8, 127),
    "int4": Element(4, 7),
    "sign": Element(1, 1),
    "fp8_e4m3": Element(8, 448, 4),
    "fp8_e5m2": Element(8, 57344, 5),
    "fp6_e3m2": Element(6, 28, 3),
    "fp6_e2m3": Element(6, 7.5, 2),
    "fp4_e2m1": Element(4, 6, 2),
    "fp12_e4m7": Element(12, 510, 4),
}
"""Kernels number them in this order."""


@dataclass(frozen=True)
class BlockFormat:
    """How values are encoded: the kind of code, and how many values share a scale.

    A block's scale makes its largest magnitude the largest code. Only `sign` differs, when it
    rounds to the nearest: its scale is then the mean magnitude of the values that are not zero.
    """

    element: str
    block_size: int = 128

    def __post_init__(self) -> None:
        if self.element not in ELEMENTS:
            raise ValueError(f"The element is one of {', '.join(ELEMENTS)}, not {self.element!r}.")
        size = self.block_size
        if not isinstance(size, int) or not 0 < size <= LARGEST_BLOCK or size % BLOCK_MULTIPLE:
            raise ValueError(
                f"The block size must be a multiple of {BLOCK_MULTIPLE}, up to {LARGEST_BLOCK}, "
                f"and {size!r} is not."
            )

    @property
    def bits(self) -> int:
        return ELEMENTS[self.element].bits

    @property
    def block_bytes(self) -> int:
        """The length of one record."""
        return self.block_size * self.bits // 8 + SCALE_BYTES

    def nbytes(self, count: int) -> int:
        """The length of so many values' records. A short last block is padded with zeros."""
        return -(-count // self.block_size) * self.block_bytes


class Noise(NamedTuple):
    """What decides stochastic rounding. Value i gets a hash of `key` and `offset + i`."""

    key: int
    offset: int

    @classmethod
    def of(cls, seed: int, offset: int = 0) -> "Noise":
        """Both fields have 32 bits. Seeds that are close together give keys that are not."""
        return cls(_mix(seed ^ _mix(seed >> 32)), offset & 0xFFFFFFFF)


def _mix(word: int) -> int:
    word &= 0xFFFFFFFF
    word = (word ^ word >> 16) * 0x7FEB352D & 0xFFFFFFFF
    word = (word ^ word >> 15) * 0x846CA68B & 0xFFFFFFFF
    return word ^ word >> 16


class CodecOp(Op, ABC):
    """Encodes fp32, bf16 or fp16 values as a flat uint8 tensor of records, and decodes them.

    A block with an infinity or a NaN has such a scale, so all of it decodes as not finite. An
    implementation overrides `run_encode` and `run_decode`, and gets checked arguments.
    """

    def encode(
        self,
        values: torch.Tensor,
        encoded: torch.Tensor,
        format: BlockFormat,
        *,
        seed: int | None = None,
        offset: int = 0,
    ) -> None:
        """Fill `encoded`. Values go to the nearest code, or with a `seed` to either neighbour.

        Such stochastic rounding is right on average. A part of a tensor that gives its `offset`
        is rounded as it would be in the whole.
        """
        self._check(values, encoded, format)
        if values.numel():
            noise = None if seed is None else Noise.of(seed, offset)
            self.run_encode(values, encoded, format, noise)

    def decode(
        self,
        encoded: torch.Tensor,
        values: torch.Tensor,
        format: BlockFormat,
        *,
        factor: float = 1.0,
        add: bool = False,
    ) -> None:
        """Write the decoded values, times `factor`, to `values`. Or `add` them to it, in fp32."""
        self._check(values, encoded, format)
        if values.numel():
            self.run_decode(encoded, values, format, factor, add)

    @abstractmethod
    def run_encode(
        self, values: torch.Tensor, encoded: torch.Tensor, format: BlockFormat, noise: Noise | None
    ) -> None: ...

    @abstractmethod
    def run_decode(
        self,
        encoded: torch.Tensor,
        values: torch.Tensor,
        format: BlockFormat,
        factor: float,
        add: bool,
    ) -> None: ...

    def _check(self, values: torch.Tensor, encoded: torch.Tensor, format: BlockFormat) -> None:
        device = self._device_of("values", values)
        check_tensor("values", values, device=device, dtypes=FLOATS)
        length = format.nbytes(values.numel())
        check_tensor("encoded", encoded, device=device, dtypes=[torch.uint8], length=length)


def codec_arguments(
    values: torch.Tensor, encoded: torch.Tensor, format: BlockFormat, dtype_code: object
) -> tuple[object, ...]:
    """A call's tensors and format, in the order of `CodecArguments` in `shared/codec_call.h`."""
    element = list(ELEMENTS).index(format.element)
    addresses = values.data_ptr(), encoded.data_ptr()
    return *addresses, dtype_code, values.numel(), element, format.block_size
