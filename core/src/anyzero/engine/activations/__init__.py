"""Activation checkpointing under DeepSpeed's names, built on torch's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from anyzero.config import ConfigSource, read_config, validate
from anyzero.config.schema import ActivationCheckpointing
from anyzero.engine.activations.region import run_region
from anyzero.engine.activations.tracker import (
    MODEL_PARALLEL,
    CudaRNGStatesTracker,
    get_cuda_rng_tracker,
)
from anyzero.errors import ConfigError
from anyzero.hal.accelerator import get_accelerator
from anyzero.mesh.mpu import groups_of_mpu
from anyzero.mesh.named_groups import latest_groups

__all__ = [
    "CudaRNGStatesTracker",
    "checkpoint",
    "configure",
    "get_cuda_rng_tracker",
    "is_configured",
    "model_parallel_cuda_manual_seed",
    "model_parallel_reconfigure_tp_seed",
    "non_reentrant_checkpoint",
    "reset",
]

_SEED_OFFSET = 2718  # Megatron's, so that a script draws the numbers that it always has


@dataclass
class _ActivationSettings:
    """What `configure` and `initialize` have chosen, for the whole process."""

    configured: bool = False
    inputs_on_host: bool = False
    mpu: Any = None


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

    `mpu_` tells `model_parallel_cuda_manual_seed` this rank's place in its tensor group.
    `checkpoint_in_cpu` wins over the config's `activation_checkpointing.cpu_checkpointing`.
    """
    document = {} if deepspeed_config is None else read_config(deepspeed_config)
    given = document.get("activation_checkpointing") or {}
    section = validate(ActivationCheckpointing, given, "activation_checkpointing.")
    on_host = section.cpu_checkpointing if checkpoint_in_cpu is None else checkpoint_in_cpu
    _settings.configured, _settings.inputs_on_host, _settings.mpu = True, on_host, mpu_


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


def model_parallel_cuda_manual_seed(seed: int) -> None:
    """Seed the device's own stream alike on every rank, and the tracker's by the tensor rank."""
    own_seed, tracker = _tensor_ranks_seed(seed), get_cuda_rng_tracker()
    tracker.reset()
    get_accelerator().manual_seed(seed)
    tracker.add(MODEL_PARALLEL, own_seed)


def model_parallel_reconfigure_tp_seed(seed: int) -> None:
    """Seed only the tracker's stream again."""
    own_seed = _tensor_ranks_seed(seed)
    with get_cuda_rng_tracker().fork():
        get_accelerator().manual_seed(own_seed)


def _tensor_ranks_seed(seed: int) -> int:
    if _settings.mpu is not None:
        group = groups_of_mpu(_settings.mpu).get("tp")
        return seed + _SEED_OFFSET + (0 if group is None else group.rank())
    if (groups := latest_groups()).size("data") == groups.shape.size > 1:
        raise ConfigError(
            "This rank's place in its tensor group is not known yet. "
            "Call checkpointing.configure with your mpu first."
        )
    return seed + _SEED_OFFSET + groups.rank("tensor")
