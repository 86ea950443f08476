"""`deepspeed.linear`'s layers. A quantised weight decodes itself, so their forwards are plain."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from anyzero import comm
from anyzero.compat.fp_quantizer import FP_Quantize, float_format
from anyzero.compat.linear.config import LoRAConfig, QuantizationConfig
from anyzero.engine.inference.quantising import quantise
from anyzero.errors import ConfigError
from anyzero.hal.ops.codec import BlockFormat
from anyzero.zero.plan.storage import place_weight


class QuantizedParameter(nn.Parameter):
    """A frozen weight that is kept in small floats. It shows the shape and dtype of its values."""

    quantization_config: QuantizationConfig

    def __new__(
        cls,
        data: torch.Tensor | None = None,
        requires_grad: bool = False,
        quantization_config: QuantizationConfig | None = None,
        quantizer: Any = None,
    ) -> Any:
        if requires_grad:
            raise ValueError("A QuantizedParameter cannot be trained. Leave requires_grad False.")
        if quantizer is not None and type(quantizer) is not FP_Quantize:
            raise ConfigError("A quantizer of your own is not built. Give a quantization_config.")
        config = quantization_config or (quantizer.q_config if quantizer else QuantizationConfig())
        weight = nn.Parameter(torch.empty(0) if data is None else data.detach(), False)
        _quantise(weight, config)
        return weight

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def dequantized(self) -> torch.Tensor:
        """A copy of its values."""
        return self.clone()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copy = QuantizedParameter(self.detach(), False, self.quantization_config)
        return memo.setdefault(id(self), copy)


class _QuantisingLinear(nn.Linear):
    """A linear layer that quantises each weight that it is given, as by a loader that assigns."""

    quantization_config: QuantizationConfig | None = None

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight" and param is not None and self.quantization_config:
            _quantise(param, self.quantization_config)
        super().register_parameter(name, param)


class QuantizedLinear(_QuantisingLinear):
    """A linear layer whose weight is a `QuantizedParameter`."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        bias: bool = False,
        quantization_config: QuantizationConfig | None = None,
        dtype: torch.dtype = torch.bfloat16,
        device: Any = None,
    ) -> None:
        super().__init__(input_dim, output_dim, bias, device, dtype)
        self.quantization_config = quantization_config or QuantizationConfig()
        self.weight = nn.Parameter(self.weight.detach(), requires_grad=False)


class LoRAOptimizedLinear(_QuantisingLinear):
    """A linear layer with a frozen weight, and an adapter of low rank that is trained."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        bias: bool = False,
        lora_config: LoRAConfig | None = None,
        quantization_config: QuantizationConfig | None = None,
        device: Any = None,
        dtype: torch.dtype = torch.bfloat16,
        linear_cls: type[nn.Module] = nn.Linear,
    ) -> None:
        if lora_config is None:
            raise ConfigError("LoRAOptimizedLinear needs a lora_config.")
        check_configs(lora_config, quantization_config)
        super().__init__(input_dim, output_dim, bias, device, dtype)
        nn.init.xavier_uniform_(self.weight)
        self.quantization_config = quantization_config
        self.weight = nn.Parameter(self.weight.detach(), requires_grad=False)
        self._configure(lora_config, linear_cls)
        if not lora_config.delay_lora_init:
            self.init_lora()

    def init_lora(self) -> None:
        """Make the adapter, which adds nothing until it is trained. One that exists is kept."""
        if not hasattr(self, "lora_weight_1"):
            rank, weight = self.lora_config.lora_r, self.weight
            like = {"bias": False, "device": weight.device, "dtype": weight.dtype}
            self.lora_weight_1 = self.linear_cls(self.input_dim, rank, **like)
            self.lora_weight_2 = self.linear_cls(rank, self.output_dim, **like)
            nn.init.kaiming_uniform_(self.lora_weight_1.get_parameter("weight"), a=math.sqrt(5))
            nn.init.zeros_(self.lora_weight_2.get_parameter("weight"))
        self.lora_weight_1.requires_grad_()
        self.lora_weight_2.requires_grad_()

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not hasattr(self, "lora_weight_1"):
            raise ConfigError("This layer has no adapter yet. Call init_lora(model) first.")
        adapted: torch.Tensor = self.lora_weight_2(self.lora_weight_1(input))
        return F.linear(input, self.weight, self.bias) + self.lora_scaling_factor * adapted

    def _configure(self, lora: LoRAConfig, linear_cls: type[nn.Module]) -> None:
        self.input_dim, self.output_dim = self.in_features, self.out_features
        self.lora_config, self.linear_cls = lora, linear_cls
        self.lora_scaling_factor = lora.lora_alpha / lora.lora_r
        self.weight.requires_grad_(False)
        ratio = lora.offload_ratio or float(lora.offload)
        place_weight(self, is_sharded=lora.base_weight_sharding > 1, offload_ratio=ratio)


class OptimizedLinear(nn.Module):
    """Makes the layer that the configs ask for, and a plain one if there are none."""

    def __new__(
        cls,
        input_dim: int,
        output_dim: int,
        bias: bool = False,
        lora_config: LoRAConfig | None = None,
        quantization_config: QuantizationConfig | None = None,
        device: Any = None,
        dtype: torch.dtype = torch.bfloat16,
        linear_cls: type[nn.Module] = nn.Linear,
    ) -> Any:
        check_configs(lora_config, quantization_config)
        sizes = input_dim, output_dim, bias
        if lora_config:
            return LoRAOptimizedLinear(
                *sizes, lora_config, quantization_config, device, dtype, linear_cls
            )
        if quantization_config and linear_cls is not nn.Linear:
            raise ConfigError("A quantised layer with no adapter has no use for linear_cls.")
        if quantization_config:
            return QuantizedLinear(*sizes, quantization_config, dtype, device)
        return linear_cls(input_dim, output_dim, bias=bias, device=device, dtype=dtype)


def optimise(layer: Any, lora: LoRAConfig | None, quantisation: QuantizationConfig | None) -> None:
    """Turn a plain linear layer into what `OptimizedLinear` makes, but with no adapter yet."""
    if quantisation:
        _quantise(layer.weight, quantisation)
    layer.__class__ = LoRAOptimizedLinear if lora else QuantizedLinear
    layer.quantization_config = quantisation
    if lora:
        layer._configure(lora, nn.Linear)


def check_configs(lora: LoRAConfig | None, quantisation: QuantizationConfig | None) -> None:
    for given, kind in (lora, LoRAConfig), (quantisation, QuantizationConfig):
        if not isinstance(given, kind | None):
            raise ValueError(f"A {kind.__name__} is needed, and not a {type(given).__name__}.")
    if quantisation:
        _format_of(quantisation)
    if lora is None:
        return
    if lora.lora_r < 1 or not 0 <= lora.offload_ratio <= 1:
        raise ConfigError("lora_r must be at least 1, and offload_ratio from 0 to 1.")
    if lora.base_weight_sharding != 1:
        comm.init_distributed()
        if lora.base_weight_sharding != (ranks := comm.get_world_size()):
            raise ConfigError(
                f"base_weight_sharding is {lora.base_weight_sharding}. Use 1, or the number of "
                f"ranks, which is {ranks}."
            )


def _format_of(config: QuantizationConfig) -> BlockFormat:
    if config.q_dtype != torch.uint8:
        raise ConfigError(f"Codes are kept in bytes, so q_dtype is uint8, not {config.q_dtype}.")
    return float_format(config.q_bits, config.mantissa_bits, config.group_size)


def _quantise(weight: Any, config: QuantizationConfig) -> None:
    """It stays the same object, so ties and `zero.Init`'s shards hold."""
    format = _format_of(config)
    if type(weight) is nn.Parameter:
        weight.__class__ = QuantizedParameter
    weight.quantization_config = config
    quantise({weight: format})
