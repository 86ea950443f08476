"""DeepSpeed's `ops.fp_quantizer`, on the block codec."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from anyzero.hal.ops.codec import ELEMENTS, SCALE_BYTES, BlockFormat
from anyzero.zero.records import codec_for

__all__ = ["FP_Quantize", "Quantizer", "matmul_fp8"]

_DEFAULT_MANTISSA_BITS = 3
_USUAL = {4: "fp4_e2m1", 6: "fp6_e3m2", 8: "fp8_e4m3", 12: "fp12_e4m7"}


def float_format(bits: int, mantissa_bits: int, group_size: int) -> BlockFormat:
    """The default mantissa stands for each width's usual one. DeepSpeed reads it only at 8 bits."""
    if bits not in _USUAL:
        raise ValueError(f"q_bits must be 4, 6, 8 or 12, and not {bits!r}.")
    element = f"fp{bits}_e{bits - 1 - mantissa_bits}m{mantissa_bits}"
    if mantissa_bits == _DEFAULT_MANTISSA_BITS or (bits, mantissa_bits) == (12, 4):  # 0.18's
        element = _USUAL[bits]
    if element not in ELEMENTS:
        raise ValueError(
            f"No {bits}-bit format has {mantissa_bits} bits of mantissa. Use {_USUAL[bits][-1]}."
        )
    return BlockFormat(element, group_size)


class Quantizer(ABC):
    """What quantises tensors in groups of `group_size` values."""

    def __init__(self, group_size: int = 512) -> None:
        self.group_size = group_size

    @abstractmethod
    def quantize(self, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any: ...

    @abstractmethod
    def dequantize(self, input_q: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor: ...


class FP_Quantize(Quantizer):
    """A quantiser to small floats. It remembers the shape and the dtype of its last tensor."""

    def __init__(self, quantization_config: Any) -> None:
        super().__init__(quantization_config.group_size)
        self.q_config = quantization_config
        self.orig_dtype: torch.dtype | None = None
        self.orig_shape = torch.Size()
        self.scale: torch.Tensor | None = None

    def quantize(
        self,
        input: torch.Tensor,
        q_bits: int = 8,
        q_mantisa_bits: int = _DEFAULT_MANTISSA_BITS,
        stochastic_mode: bool = False,
        return_meta_tensor: bool = False,
    ) -> Any:
        """A row of bytes for each group: its codes, and then its scale.

        With `return_meta_tensor`, the codes in the input's shape and the scales come apart.
        """
        format = float_format(q_bits, q_mantisa_bits, self.group_size)
        if return_meta_tensor and (q_bits != 8 or input.numel() % self.group_size):
            raise ValueError("return_meta_tensor needs q_bits=8, and a tensor of whole groups.")
        records = input.new_empty(format.nbytes(input.numel()), dtype=torch.uint8)
        seed = int(torch.randint(1 << 62, (), device="cpu")) if stochastic_mode else None
        codec_for(input).encode(input.detach().contiguous().view(-1), records, format, seed=seed)
        rows = records.view(-1, format.block_bytes)
        self.orig_dtype, self.orig_shape = input.dtype, input.shape
        self.scale = rows[:, -SCALE_BYTES:].clone(memory_format=torch.contiguous_format)
        if return_meta_tensor:
            return rows[:, :-SCALE_BYTES].contiguous().view(input.shape), self.scale
        return rows

    def dequantize(
        self,
        input_q: torch.Tensor,
        fp_out: torch.Tensor | None = None,
        q_bits: int = 8,
        q_mantisa_bits: int = _DEFAULT_MANTISSA_BITS,
        scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if fp_out is None:
            fp_out = self._new_output(input_q, self.orig_shape)
        format = float_format(q_bits, q_mantisa_bits, self.group_size)
        return _decode_into(fp_out, _rows(input_q, scale, format), format)

    def selective_dequantize(
        self,
        input_q: torch.Tensor,
        indexes: torch.Tensor,
        fp_out: torch.Tensor | None = None,
        q_bits: int = 8,
        q_mantisa_bits: int = _DEFAULT_MANTISSA_BITS,
        scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Only those entries along the first dimension, as some experts of a stack."""
        shape = self.orig_shape
        if fp_out is None:
            fp_out = self._new_output(input_q, (len(indexes), *shape[1:]))
        if len(shape) < 2 or shape[1:].numel() % self.group_size:
            raise ValueError(
                "selective_dequantize needs entries that are whole groups, but the last tensor "
                f"that was quantised has the shape {tuple(shape)}, in groups of {self.group_size}."
            )
        format = float_format(q_bits, q_mantisa_bits, self.group_size)

        def chosen(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.reshape(shape[0], -1).index_select(0, indexes.to(tensor.device))

        rows = _rows(chosen(input_q), None if scale is None else chosen(scale), format)
        return _decode_into(fp_out, rows, format)

    def get_scales(self) -> torch.Tensor:
        """Those of the last tensor, as a column of fp32."""
        if self.scale is None:
            raise RuntimeError("There are no scales yet. Call quantize first.")
        return self.scale.view(torch.float32)

    def to(self, *args: Any, **kwargs: Any) -> None:
        if self.scale is not None:
            self.scale = self.scale.to(self.scale.new_empty(0).to(*args, **kwargs).device)

    def _new_output(self, input_q: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        if self.orig_dtype is None:
            raise RuntimeError("The shape to restore is not known. Call quantize first.")
        return input_q.new_empty(shape, dtype=self.orig_dtype)


def matmul_fp8(
    inp: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    quantization_group_size: int,
    quantizer: FP_Quantize,
) -> torch.Tensor:
    """`inp @ weight`, for the codes and the scales that `return_meta_tensor` gives."""
    if quantization_group_size != quantizer.group_size:
        raise ValueError(
            f"quantization_group_size is {quantization_group_size}, but the quantizer has groups "
            f"of {quantizer.group_size}."
        )
    return inp @ quantizer.dequantize(weight, inp.new_empty(weight.shape), scale=scale)


def _rows(codes: torch.Tensor, scale: torch.Tensor | None, format: BlockFormat) -> torch.Tensor:
    if scale is None:
        return codes
    codes = codes.reshape(-1, format.block_bytes - SCALE_BYTES)
    return torch.cat([codes, scale.contiguous().view(torch.uint8).view(-1, SCALE_BYTES)], dim=1)


def _decode_into(values: torch.Tensor, rows: torch.Tensor, format: BlockFormat) -> torch.Tensor:
    if rows.numel() != (needed := format.nbytes(values.numel())):
        raise ValueError(
            f"{values.numel()} values take {needed} bytes as {format.element}, but {rows.numel()} "
            "were given. Pass the q_bits that quantize had, and any scale that it returned."
        )
    codec_for(values).decode(rows.contiguous().view(-1), values.view(-1), format)
    return values
