"""Activation checkpointing under DeepSpeed's names, built on torch's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from anyzero.config import ConfigSource, read_config, validate
from anyzero.config.schema import ActivationCheckpointing
from anyzero.engine.activations.region import run_region
from anyzero.errors import ConfigError

__all__ = ["checkpoint", "configure", "is_configured", "non_reentrant_checkpoint", "reset"]


@dataclass
class _ActivationSettings:
    """What `configure` and `initialize` have chosen, for the whole process."""

    configured: bool = False
    inputs_on_host: bool = False


_settings = _ActivationSettings()


def configure(
    mpu_: Any,
    deepspeed_config: ConfigSource | None = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    """Choose where saved inputs wait, for this process. The other settings have no effect.

    `checkpoint_in_cpu` wins over the config's `activation_checkpointing.cpu_checkpointing`.
    """
    if mpu_ is not None:
        raise ConfigError("mpu_ asks for model parallelism, which is not built. Pass None.")
    document = {} if deepspeed_config is None else read_config(deepspeed_config)
    given = document.get("activation_checkpointing") or {}
    section = validate(ActivationCheckpointing, given, "activation_checkpointing.")
    on_host = section.cpu_checkpointing if checkpoint_in_cpu is None else checkpoint_in_cpu
    _settings.configured, _settings.inputs_on_host = True, on_host


def _apply_config(section: ActivationCheckpointing) -> None:
    """For `initialize`. A config that is silent leaves what `configure` chose."""
    if "cpu_checkpointing" in section.model_fields_set:
        _settings.inputs_on_host = section.cpu_checkpointing


def is_configured() -> bool:
    """Whether `configure` has been called. Checkpointing works without it."""
    return _settings.configured


def reset() -> None:
    """There is nothing to free: what a checkpoint saves goes with its graph."""


def checkpoint(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the function, keep only its inputs, and call it again when backward needs the rest.

    As in DeepSpeed, a list comes back as a tuple, and a tuple or list of one item as that item.
    """
    output = run_region(function, args, kwargs, _settings.inputs_on_host)
    if type(output) in (tuple, list):
        return output[0] if len(output) == 1 else tuple(output)
    return output


non_reentrant_checkpoint = checkpoint
