"""`init_inference`: make a model ready to run, with no training."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from anyzero._text import brief
from anyzero.config import ConfigSource, read_config, validate
from anyzero.config.inference_schema import InferenceConfig
from anyzero.engine.inference.engine import InferenceEngine
from anyzero.errors import ConfigError

__all__ = ["default_inference_config", "init_inference"]


def init_inference(
    model: nn.Module, config: ConfigSource | InferenceConfig | None = None, **kwargs: Any
) -> InferenceEngine:
    """Load, cast, place and compile a model in place, and return an engine that runs it.

    The settings are the keys of `config`, which is a dict or a path, and the keyword arguments.
    With `zero={"stage": 3}` the weights are sharded or offloaded, and every rank must call it.
    """
    if isinstance(config, InferenceConfig):
        config = config.model_dump(exclude_unset=True)
    document = _merged({} if config is None else read_config(config), kwargs)
    return InferenceEngine(model, validate(InferenceConfig, document))


def default_inference_config() -> dict[str, Any]:
    """Every key of `init_inference`, with its default."""
    return InferenceConfig().model_dump()


def _merged(document: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in arguments.items():
        if document.get(key, value) != value:
            raise ConfigError(
                f"{key} is {brief(document[key])} in config=, and {brief(value)} as an argument. "
                "Keep one."
            )
    return {**document, **arguments}
