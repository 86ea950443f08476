"""Which dtype each of a model's tensors is cast to for inference."""

from collections.abc import Iterator

import torch
from torch import nn

from anyzero._torch_private import NormWithRunningStatistics
from anyzero.checkpoint.export.description import transformers_model_in
from anyzero.config.inference_schema import InferenceConfig
from anyzero.errors import AcceleratorError, warn
from anyzero.hal.accelerator import get_accelerator
from anyzero.zero.owners import shape_of


def casts_for(model: nn.Module, config: InferenceConfig) -> dict[torch.Tensor, torch.dtype]:
    """The tensors that change, as under `Module.to`, but for those that need fp32's digits."""
    if (dtype := config.dtype) is None:
        return {}
    weights = [parameter for parameter in model.parameters() if _is_castable(parameter)]
    largest = max(weights, key=lambda weight: shape_of(weight).numel(), default=None)
    present = torch.float32 if largest is None else largest.dtype
    if dtype == torch.int8:  # which is how the weights are kept, and not what they compute in
        dtype = present if present == torch.bfloat16 else torch.float16
    if dtype not in (accelerator := get_accelerator()).supported_dtypes():
        raise AcceleratorError(
            f"This {accelerator.device_name()} device has no {dtype}. Give another dtype."
        )
    if present == torch.bfloat16 and "dtype" not in config.model_fields_set:
        warn(
            "The model is in bf16, and init_inference casts it to fp16, as DeepSpeed does by "
            "default. Its activations may then overflow. Pass dtype=torch.bfloat16 to keep it."
        )
    casts = dict.fromkeys([*weights, *filter(_is_castable, model.buffers())], dtype)
    for tensor in _kept_in_fp32(model, present, dtype):
        if tensor in casts:
            casts[tensor] = torch.float32
    return {tensor: cast for tensor, cast in casts.items() if cast != tensor.dtype}


def _is_castable(tensor: torch.Tensor) -> bool:
    """A quantised weight has one byte for each value, or a class that moves it in its own way."""
    is_plain = type(tensor).to is torch.Tensor.to
    return is_plain and tensor.is_floating_point() and tensor.element_size() > 1


def _kept_in_fp32(
    model: nn.Module, present: torch.dtype, dtype: torch.dtype
) -> Iterator[torch.Tensor]:
    """What `from_pretrained` would keep, quantisers' scales, and buffers that were kept wider."""
    lists = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * (dtype == torch.float16)]
    for module in model.modules():
        if parts := [part for kind in lists for part in getattr(module, kind, None) or ()]:
            tensors = (*module.named_parameters(), *module.named_buffers())
            yield from (t for name, t in tensors if any(f".{p}." in f".{name}." for p in parts))
        if transformers_model_in(module) is module:  # rounded frequencies shift far positions
            frequencies = (buffer for name, buffer in module.named_buffers() if "inv_freq" in name)
            yield from (buffer for buffer in frequencies if buffer.dtype == torch.float32)
        own = dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])
        if "weight" in own and not _is_castable(own["weight"]):
            yield from (
                t for name, t in own.items() if "scale" in name and t.dtype == torch.float32
            )
        for buffer in module.buffers(recurse=False):
            if buffer.dtype == torch.float32 and present.itemsize < buffer.dtype.itemsize:
                yield buffer
                if isinstance(module, NormWithRunningStatistics):  # its kernel wants one dtype
                    yield from module.parameters()
