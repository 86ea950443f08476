"""Build the model of a config.json, with no weights, no download and none of its own code."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from anyzero.checkpoint.export.meta_model import config_of, offline
from anyzero.errors import ConfigError

_REPEATS = re.compile(r"(layers?|experts|depth)$")
_MOST_REPEATS = 2048
_MOST_MEGABYTES = 16


def model_of_config(file: Path) -> nn.Module:
    document = _read(file)
    if not (isinstance(document, dict) and isinstance(kind := document.get("model_type"), str)):
        raise ConfigError(f"{file} has no model_type, so it is not a Hugging Face model's config.")
    try:
        import transformers
    except ImportError as error:
        raise ConfigError(
            f"Reading {file} needs transformers ({error}). Install it, or give a parameter count."
        ) from error
    if kind not in transformers.CONFIG_MAPPING:
        raise ConfigError(
            f"transformers {transformers.__version__} has no model of type {kind!r}, and a model's "
            "own code is never run. Upgrade transformers, or give a parameter count."
        )
    with offline():
        try:
            model = _build(transformers, document)
            if document.get("attn_implementation") != "eager":
                with suppress(AttributeError, ValueError):  # it has no other
                    model.set_attn_implementation("sdpa")
        except Exception as error:
            raise ConfigError(
                f"transformers cannot build the model of {file}. {type(error).__name__}: {error}"
            ) from error
    as_built: nn.Module = model.float()
    return as_built


def _read(file: Path) -> Any:
    """Not as Hjson, which makes 1.0 an integer and Infinity text: transformers checks types."""
    if file.stat().st_size > _MOST_MEGABYTES << 20:
        raise ConfigError(f"{file} is over {_MOST_MEGABYTES} MB. Give the model's config.json.")
    try:
        return json.loads(file.read_bytes(), object_hook=partial(_unless_endless, file))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ConfigError(f"{file} cannot be read as JSON: {error}.") from None


def _unless_endless(file: Path, section: dict[str, Any]) -> dict[str, Any]:
    for key, value in section.items():
        if _REPEATS.search(key) and isinstance(value, int) and value > _MOST_REPEATS:
            raise ConfigError(f"{key} is {value} in {file}. A plan is for up to {_MOST_REPEATS}.")
    return section


def _build(transformers: Any, document: Mapping[str, Any]) -> Any:
    config = config_of(document)
    architectures = config.architectures or []
    with torch.device("meta"):
        for name in architectures:
            kind = getattr(transformers, name, None)
            if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
                return kind(config)
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        return auto.from_config(config, trust_remote_code=False)
