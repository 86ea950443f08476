"""Give a model on the meta device LoRA adapters, and a 4-bit base for QLoRA."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any, get_args

import torch
from torch import nn

from anyzero.config.weight_schema import WeightElement
from anyzero.errors import ConfigError
from anyzero.zero.params.packed import Scales

_BLOCK = 64  # bitsandbytes keeps an fp32 scale for this many weights


@dataclass(frozen=True)
class Lora:
    """The adapters that a plan is for."""

    rank: int
    targets: str = "all-linear"
    """The names of modules, with commas between them."""
    has_4bit_base: bool = False
    base_format: str | None = None
    """The codes in which the engine keeps the frozen weights."""

    def __post_init__(self) -> None:
        if self.base_format not in (None, *(formats := get_args(WeightElement))):
            raise ConfigError(
                f"--base-format is {self.base_format!r}. Use one of {', '.join(formats)}."
            )

    def __str__(self) -> str:
        text = f"{'QLoRA' if self.has_4bit_base else 'LoRA'} of rank {self.rank} on {self.targets}"
        return f"{text}, with the base in {self.base_format}" if self.base_format else text


def with_adapters(model: Any, lora: Lora) -> nn.Module:
    if not hasattr(model, "get_output_embeddings"):
        raise ConfigError("Adapters depend on the architecture. Give its config.json, not a count.")
    try:
        peft = import_module("peft")
    except ImportError as error:
        raise ConfigError(f"A plan for LoRA needs peft ({error}). Install it.") from error
    head = model.get_output_embeddings()
    linear = [
        m for m in model.modules() if type(m).__name__ in ("Linear", "Conv1D") and m is not head
    ]
    names = [name.strip() for name in lora.targets.split(",")]
    config = peft.LoraConfig(
        r=lora.rank,
        target_modules=lora.targets if lora.targets == "all-linear" else names,
        fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for layer in linear),
    )
    try:
        with torch.device("meta"):
            adapted: nn.Module = peft.get_peft_model(model, config)
    except ValueError as error:
        raise ConfigError(f"peft refuses --lora-targets {lora.targets}. {error}") from error
    for layer in linear if lora.has_4bit_base else ():
        _quantize(layer)
    return adapted


def _quantize(layer: Any) -> None:
    """It gets the codes and the scales that bitsandbytes would keep."""
    numel = layer.weight.numel()
    outputs = layer.out_features if isinstance(layer, nn.Linear) else layer.nf
    codes = torch.empty(-(-numel // 2), dtype=torch.uint8, device="meta")
    scales = torch.empty(-(-numel // _BLOCK), dtype=torch.float32, device="meta")
    layer.weight = nn.Parameter(codes, requires_grad=False)
    layer.weight_absmax = Scales(scales, requires_grad=False)
    layer.forward = lambda inputs: _Dequantizing.apply(inputs, outputs)  # type: ignore[no-untyped-call]


class _Dequantizing(torch.autograd.Function):
    """The memory of a 4-bit layer: each pass makes the whole weight, and keeps nothing."""

    @staticmethod
    def forward(ctx: Any, inputs: Any, outputs: int) -> Any:
        ctx.shape = inputs.shape[-1], outputs
        return inputs @ inputs.new_empty(ctx.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient @ gradient.new_empty(ctx.shape).T, None
