"""`init_inference`'s keys that split a model, as the arguments that `initialize` takes."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from anyzero._text import brief
from anyzero.config.inference_schema import InferenceConfig
from anyzero.engine.initialization.megatron import is_marked
from anyzero.engine.initialization.tensor_requests import mpu_with
from anyzero.errors import ConfigError
from anyzero.mesh.mpu import groups_of_mpu


class ModelSplit(NamedTuple):
    """How a model is to be split."""

    sections: dict[str, Any]
    """Those of a training config. There are none if the model has split itself."""
    mpu: Any


def model_split(model: nn.Module, config: InferenceConfig) -> ModelSplit | None:
    """`None` if each rank is to have the whole model."""
    split = _tensor_split(model, config)
    if len(sizes := {config.moe.ep_size, config.ep_size} - {1}) > 1:
        raise ConfigError(f"moe.ep_size and ep_size give the sizes {sorted(sizes)}. Keep one.")
    if sizes:
        split = split or ModelSplit({}, None)
        split.sections["expert_parallel"] = {"autoep_size": sizes.pop()}
    if split and config.keep_module_on_host:
        raise ConfigError(
            "keep_module_on_host does not go with a split model. Leave it out: only this "
            "rank's part of the model goes to the device."
        )
    return split


def _tensor_split(model: nn.Module, config: InferenceConfig) -> ModelSplit | None:
    keys = config.tensor_parallel
    mpu = config.mpu if keys.mpu is None else keys.mpu
    if mpu is None and keys.tp_group is not None:
        mpu = mpu_with(keys.tp_group)
    sizes = {keys.tp_size, config.mp_size} - {1}
    if _may_split(mpu):
        group = groups_of_mpu(mpu).get("tp")
        sizes.add(1 if group is None else group.size())
    if len(sizes) > 1:
        raise ConfigError(
            f"tp_size, mp_size, tp_group and mpu give the sizes {sorted(sizes)}. Keep one."
        )
    if (size := max(sizes, default=1)) == 1:
        return None
    if mpu is not None and any(map(is_marked, model.parameters())):
        return ModelSplit({}, mpu)
    section: dict[str, Any] = {"autotp_size": size}
    if "tp_grain_size" in keys.model_fields_set:
        section["tp"] = {"tp_grain_size": keys.tp_grain_size}
    if config.injection_policy:
        specs = _layer_specs(model, config.injection_policy)
        section["partition_config"] = {"layer_specs": specs, "use_default_specs": False}
    return ModelSplit({"tensor_parallel": section}, mpu)


def _may_split(mpu: Any) -> bool:
    return mpu is not None and getattr(mpu, "get_model_parallel_world_size", int)() != 1


def _layer_specs(model: nn.Module, policy: object) -> list[dict[str, Any]]:
    """In each block that the policy names, those layers are split by row, the others by column."""
    if not isinstance(policy, Mapping) or not all(isinstance(kind, type) for kind in policy):
        raise ConfigError(
            "injection_policy must be a dict from a block's class to the names of the layers that "
            f"end its attention and its MLP, and it is {brief(policy)}."
        )
    patterns: dict[str, list[str]] = {"row": [], "column": []}
    for kind, given in policy.items():
        ends = (given,) if isinstance(given, str) else given
        if not isinstance(ends, tuple | list) or not all(isinstance(end, str) for end in ends):
            raise ConfigError(
                f"injection_policy has {brief(given)} for {kind.__name__}. Kernel injection is not "
                "built, so give the names of layers, or leave the key out."
            )
        blocks = [(path, block) for path, block in model.named_modules() if isinstance(block, kind)]
        layers = [n for path, b in blocks for n, m in b.named_modules(prefix=path) if _is_linear(m)]
        if unknown := [end for end in ends if not any(name.endswith(end) for name in layers)]:
            raise ConfigError(
                f"injection_policy names {unknown[0]!r}, but no linear layer in a {kind.__name__} "
                "of this model has a name that ends so."
            )
        for name in layers:
            style = "row" if name.endswith(tuple(ends)) else "column"
            patterns[style].append(rf"{re.escape(name)}\.weight$")
    return [{"patterns": names, "partition_type": style} for style, names in patterns.items()]


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"  # GPT-2's
