"""Which dtype each of a model's tensors computes in."""

from fnmatch import fnmatchcase

import torch
from torch import nn

from anyzero._torch_private import NormWithRunningStatistics
from anyzero.config import Config
from anyzero.zero.policy import DTYPES


def low_precision(config: Config) -> torch.dtype | None:
    return torch.float16 if config.fp16.enabled else torch.bfloat16 if config.bf16.enabled else None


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
    return dtypes


def _cast(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.dtype:
    quantised = not tensor.is_floating_point() or tensor.element_size() == 1
    return tensor.dtype if dtype is None or quantised else dtype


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
