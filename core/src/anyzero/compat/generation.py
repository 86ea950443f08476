"""What scripts that generate expect of DeepSpeed: its hooks, its hybrid engine and its caches.

They take those steps to have the weights gathered once. Here `generate` sees to that by itself.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from anyzero.engine.engine import Engine
from anyzero.engine.initialization import initialize
from anyzero.zero.gathered_parameters import GatheredParameters
from anyzero.zero.model import ShardedModel


class ParameterOffload:
    """An optimizer's `parameter_offload`, whose hooks TRL takes off to generate, and puts back.

    It has none to give. Ours cost next to nothing while the parameters are gathered, and since they
    stay on, an error between the two calls cannot leave the model without them.
    """

    def __init__(self, model: ShardedModel) -> None:
        if not model.policy.shards_weights:
            raise AttributeError("Only a stage-3 optimizer has a parameter_offload.")
        self.module = model.module
        self.forward_hooks: list[Any] = []
        self.backward_hooks: list[Any] = []
        # Callers add these to the module's own parameters. A whole model has no others.
        vars(self.module).setdefault("ds_external_parameters", tuple)

    def _register_deepspeed_module(self, module: nn.Module, count: object = None) -> None: ...

    _register_hooks_recursively = _register_deepspeed_module


@contextmanager
def unwrap_model_for_generation(model: nn.Module) -> Iterator[nn.Module]:
    """Make all of the model whole, whatever the budget. Every rank must enter it."""
    with GatheredParameters(model.parameters()):
        yield model


def empty_partition_cache(model: ShardedModel) -> None:
    """Free the gathered weights that are not in use, and the memory that is kept for reuse."""
    model.gatherer.free_idle()
    model.pool.clear()
    gc.collect()
    model.transport.accelerator.empty_cache()


class _HybridEngineType(type):
    """What makes `DeepSpeedHybridEngine` a kind of engine, although there is only one class."""

    def __call__(cls, args: Any, model: nn.Module, **kwargs: Any) -> Engine:
        return initialize(args, model, **kwargs)[0]

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Engine) and value._settings.hybrid_engine.enabled


class DeepSpeedHybridEngine(metaclass=_HybridEngineType):
    """Any engine whose config has `hybrid_engine` enabled."""


class HybridMembers:
    """The members that such an engine gains.

    No kernels are injected, so adapters run as the model defines them, with nothing to fuse.
    """

    is_lora_fused = False

    def fuse_lora_weight(self) -> None: ...

    def unfuse_lora_weight(self) -> None: ...

    def unfuse_lora_weight_non_pinned(self) -> None: ...

    def retake_inference_cache(self) -> None: ...
