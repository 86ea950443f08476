"""`deepspeed.elasticity` and `ds_elastic`, with the answers of DeepSpeed 0.18.8."""

import argparse
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from anyzero.config import elasticity, read_config, validate
from anyzero.config.elasticity import (
    Elasticity,
    ElasticityConfigError,
    ElasticityError,
    ElasticityIncompatibleWorldSize,
)
from anyzero.config.section import says_enabled
from anyzero.errors import ConfigError

__all__ = [
    "ELASTICITY",
    "ENABLED",
    "ENABLED_DEFAULT",
    "ElasticityConfig",
    "ElasticityConfigError",
    "ElasticityError",
    "ElasticityIncompatibleWorldSize",
    "compute_elastic_config",
    "elasticity_enabled",
    "ensure_immutable_elastic_config",
    "is_torch_elastic_compatible",
]

ELASTICITY, ENABLED, ENABLED_DEFAULT = "elasticity", "enabled", False
_FIRST_VERSION = 0, 3, 8


class ElasticityConfig:
    """The section's values, under DeepSpeed's names for them."""

    def __init__(self, param_dict: Mapping[str, Any]) -> None:
        values = _section(param_dict).model_dump(include=set(Elasticity.model_fields))
        values["max_acceptable_batch_size"] = values.pop("max_train_batch_size")
        values["micro_batches"] = values.pop("micro_batch_sizes")
        values["prefer_larger_batch_size"] = values.pop("prefer_larger_batch")
        vars(self).update(values, min_time=values["min_time"] or 0)

    def __repr__(self) -> str:
        return json.dumps(vars(self), sort_keys=True, indent=4)


def compute_elastic_config(
    ds_config: Mapping[str, Any],
    target_deepspeed_version: str,
    world_size: int = 0,
    return_microbatch: bool = False,
) -> tuple[Any, ...]:
    """The batch size and the numbers of ranks that it suits.

    With `world_size` or `return_microbatch`, the micro-batch size follows. Version 0.2 of the
    section needs the number of ranks, and takes it from `WORLD_SIZE` if none is given.
    """
    if not isinstance(ds_config, Mapping):
        raise ValueError(f"ds_config must be a dict, not {type(ds_config).__name__}.")
    if not elasticity_enabled(ds_config):
        raise ElasticityConfigError('The config has no elasticity section with "enabled": true.')
    if tuple(map(int, re.findall(r"\d+", target_deepspeed_version)[:3])) < _FIRST_VERSION:
        raise ElasticityError(f"DeepSpeed {target_deepspeed_version} had no elasticity yet.")
    section = _section(ds_config[ELASTICITY])
    if world_size > 0:
        batch = elasticity.batch_for(section, world_size)
        return *batch, elasticity.micro_batch_for(section, batch, world_size)
    if section.version == 0.1 and not return_microbatch:
        return (*elasticity.preferred_batch(section),)
    given = os.environ.get("WORLD_SIZE", "")
    if not given.isdecimal() or not (ranks := int(given)):
        raise ElasticityConfigError(
            "The answer depends on the number of ranks. Pass world_size=, or set WORLD_SIZE."
        )
    batch = elasticity.batch_for(section, ranks)
    if not return_microbatch:
        return (*batch,)
    fitting = elasticity.fitting_micro_batches(section, batch.size, ranks)
    micro = max(fitting, default=None) if section.prefer_larger_batch else next(iter(fitting), None)
    return *batch, micro


def elasticity_enabled(ds_config: Mapping[str, Any]) -> bool:
    return says_enabled(ds_config.get(ELASTICITY))


def ensure_immutable_elastic_config(runtime_elastic_config_dict: Mapping[str, Any]) -> None:
    """Raise if the scheduler, by `DEEPSPEED_ELASTICITY_CONFIG`, has planned with other values."""
    elasticity.require_schedulers_section(_section(runtime_elastic_config_dict))


def is_torch_elastic_compatible() -> bool:
    return True


def main(arguments: Sequence[str] | None = None) -> None:
    """The `ds_elastic` command."""
    parser = argparse.ArgumentParser("ds_elastic", description="Show what `elasticity` chooses.")
    parser.add_argument("-c", "--config", required=True, help="the config file")
    parser.add_argument("-w", "--world-size", type=int, default=0, help="the number of ranks")
    options = parser.parse_args(arguments)
    try:
        document = read_config(options.config)
        if options.world_size > 0 or "WORLD_SIZE" in os.environ or not elasticity_enabled(document):
            answers = compute_elastic_config(document, "0.18.8", options.world_size)
        else:
            answers = elasticity.preferred_batch(_section(document[ELASTICITY]))
    except ConfigError as error:
        sys.exit(f"ds_elastic: {error}")
    names = "final_batch_size", "valid_gpus", "micro_batch_size"
    for name, answer in zip(names, answers, strict=False):
        print(f"{name + ' ':.<21} {answer}")


def _section(given: Mapping[str, Any]) -> Elasticity:
    try:
        return validate(Elasticity, given, prefix="elasticity.")
    except ConfigError as error:
        raise ElasticityConfigError(str(error).replace("elasticity. is", "elasticity is")) from None
