"""Which dtype each of a model's tensors computes in."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn

from anyzero._torch_private import NormWithRunningStatistics, map_tensors
from anyzero.config import Config
from anyzero.errors import AcceleratorError
from anyzero.zero.plan.policy import DTYPES


def low_precision(config: Config) -> torch.dtype | None:
    return torch.float16 if config.fp16.enabled else torch.bfloat16 if config.bf16.enabled else None


def autocast_of(config: Config, device_type: str) -> Callable[[], AbstractContextManager[Any]]:
    """What the engine's forward runs under."""
    if not config.torch_autocast.enabled:
        return nullcontext
    return partial(torch.autocast, device_type, DTYPES.get(config.torch_autocast.dtype or ""))


def check_autocast(config: Config, device_type: str) -> None:
    try:
        with autocast_of(config, device_type)():
            if not torch.is_autocast_enabled(device_type):
                raise RuntimeError("it has no autocast to that dtype")
    except (RuntimeError, AssertionError) as error:
        raise AcceleratorError(
            f"torch_autocast cannot run on this {device_type} device: {error}. Use bf16.enabled."
        ) from error


def cast_inputs(inputs: Any, config: Config) -> Any:
    if not (config.fp16.enabled and config.fp16.auto_cast):
        return inputs
    return map_tensors(lambda tensor: tensor.to(_cast(tensor, torch.float16)), inputs)


def compute_dtypes(model: nn.Module, config: Config) -> dict[torch.Tensor, torch.dtype]:
    """A dtype for every parameter and buffer. Buffers keep theirs unless the config says not."""
    buffer_dtype = DTYPES.get(config.data_types.buffer_dtype or "")
    parameter_dtype = low_precision(config)
    dtypes: dict[torch.Tensor, torch.dtype] = {
        p: _cast(p, parameter_dtype) for p in model.parameters()
    }
    dtypes |= {buffer: _cast(buffer, buffer_dtype) for buffer in model.buffers()}
    if parameter_dtype:
        dtypes |= {tensor: _cast(tensor, torch.float32) for tensor in _kept_in_fp32(model, config)}
        for module in model.modules():
            # torch's kernels want a norm's weights in the dtype of its statistics.
            if isinstance(module, NormWithRunningStatistics) and module.running_mean is not None:
                dtypes |= dict.fromkeys(module.parameters(), dtypes[module.running_mean])
    dtypes |= {tensor: tensor.dtype for tensor in _of_quantised_layers(model)}
    return dtypes


def needing_all_digits(model: nn.Module, config: Config) -> set[torch.Tensor]:
    """The tensors that stay in fp32 under any precision, and those of other quantisers' layers."""
    return {*_kept_in_fp32(model, config), *_of_quantised_layers(model)}


def _cast(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return tensor.dtype if dtype is None or _is_quantised(tensor) else dtype


def _is_quantised(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() or tensor.element_size() == 1


def _of_quantised_layers(model: nn.Module) -> Iterator[torch.Tensor]:
    """In a model that transformers has quantised. Rounding a scale would change the weights."""
    for quantised in (m for m in model.modules() if vars(m).get("is_quantized") is True):
        for layer in quantised.modules():
            own = dict(
                (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
            )
            # Any model may have integer buffers, such as its positions.
            weights = (t for n, t in own.items() if isinstance(t, nn.Parameter) or "weight" in n)
            if any(map(_is_quantised, weights)):
                yield from (tensor for name, tensor in own.items() if not name.endswith("bias"))


def _kept_in_fp32(model: nn.Module, config: Config) -> list[torch.Tensor]:
    patterns = config.data_types.keep_in_fp32_modules
    if patterns is None:  # transformers' models list what must stay in fp32 even under bf16
        patterns = [
            f"{path}*{pattern}"
            for path, module in model.named_modules()
            for pattern in getattr(module, "_keep_in_fp32_modules_strict", None) or ()
        ]
    return [
        tensor
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
        if any(fnmatchcase(name, f"*{pattern}*") for pattern in patterns)
    ]
