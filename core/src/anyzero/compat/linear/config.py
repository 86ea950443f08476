"""The settings of `deepspeed.linear`'s layers."""

from dataclasses import dataclass, field

import torch

_LLAMAS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


@dataclass
class LoRAConfig:
    """A layer's adapter, and where an engine keeps the weight that it adapts."""

    lora_r: int = 64
    lora_alpha: float = 16.0
    base_weight_sharding: int = 1
    """1, or the number of ranks to shard the weight below stage 3 too."""
    offload: bool = False
    offload_ratio: float = 0.0
    """The share of the weights that wait in host memory. With `offload` alone, all do."""
    delay_lora_init: bool = False
    """Leave the adapter for `init_lora` to make, so that a base's state dict loads strictly."""
    target_mods: list[str] = field(default_factory=lambda: list(_LLAMAS))
    """`Init` adapts the layers that have any of these in their names."""


@dataclass
class QuantizationConfig:
    """The small floats in which a weight is kept."""

    q_bits: int = 8
    mantissa_bits: int = 3
    group_size: int = 512
    q_dtype: torch.dtype = torch.uint8
