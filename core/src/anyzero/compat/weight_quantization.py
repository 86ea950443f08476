"""DeepSpeed's call that quantises a model's weights for ZeRO-Inference."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from anyzero.config import validate
from anyzero.config.weight_schema import WeightQuantisation
from anyzero.engine.inference.quantising import choose_weights, quantise
from anyzero.errors import ConfigError


def init_group_wise_weight_quantization(
    model: nn.Module, ds_config: Mapping[str, Any]
) -> nn.Module:
    """Quantise, in place, the layers that `weight_quantization` names.

    Weights that `zero.Init` has sharded are encoded when `initialize` takes the model.
    """
    section = ds_config.get("weight_quantization") or {}
    if not (keys := validate(WeightQuantisation, section, "weight_quantization.")).enabled:
        raise ConfigError("The config needs a weight_quantization section, with post_init_quant.")
    quantise(choose_weights(model, keys))
    return model
