"""The expert size that a model's `MoE` layers ask for, in place of the config."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from anyzero.errors import ConfigError
from anyzero.parallel.experts.routed import lists_to_divide


def with_layers_expert_size(document: dict[str, Any], model: object) -> dict[str, Any]:
    """The config, with the largest of the layers' sizes. A job has one, and no result shows it."""
    layers = lists_to_divide(model) if isinstance(model, nn.Module) else []
    if (size := max((layer.block.ranks for layer in layers), default=1)) == 1:
        return document
    section = document.get("expert_parallel")
    if not isinstance(section, Mapping) or section.get("enabled") is False:
        section = {}
    if (given := section.get("autoep_size")) not in (None, "auto", 1, size):
        raise ConfigError(
            f"expert_parallel.autoep_size is {given}, but the model has an MoE whose ep_size is "
            f"{size}. Change one of them."
        )
    return document | {"expert_parallel": {**section, "enabled": True, "autoep_size": size}}
