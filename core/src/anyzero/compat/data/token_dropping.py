"""The calls of `data_routing.helper`, which start random-LTD and save a model without it."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch import nn

from anyzero.engine.engine import Engine
from anyzero.errors import ConfigError

__all__ = ["convert_to_random_ltd", "remove_random_ltd_state_dict", "save_without_random_ltd"]


def convert_to_random_ltd(model: Engine, convert_type: type | tuple[type, ...]) -> Engine:
    """Have the layers of that class drop tokens, as the config says. `model` is the engine."""
    if not isinstance(model, Engine):
        raise ConfigError("convert_to_random_ltd needs the engine, so call initialize first.")
    shape = model._sharded.transport.mesh.shape
    if shape.size_of(["pp", "sp"]) > 1:
        raise ConfigError(
            "Random-LTD does not work with a pipeline or with sequence parallelism, which pass "
            "whole sequences between the layers. Switch one of the two off."
        )
    layers = [module for module in model.module.modules() if isinstance(module, convert_type)]
    reference = weakref.ref(model._sharded)

    def is_in_use() -> bool:
        sharded = reference()
        return sharded is not None and sharded.is_training

    model._feed.drop_tokens_in(layers, is_in_use)
    return model


def save_without_random_ltd(model: nn.Module) -> dict[str, Any]:
    """The model's own state dict. At stage 3, call it inside `GatheredParameters`."""
    return remove_random_ltd_state_dict(getattr(model, "module", model).state_dict())


def remove_random_ltd_state_dict(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """With the plain model's names. Only a state dict that DeepSpeed made has any others."""
    return {name.replace(".random_ltd_layer", ""): value for name, value in state_dict.items()}
