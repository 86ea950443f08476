"""What must hold of the model and the optimizer before they are sharded."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from anyzero.config import BatchSizes, Config
from anyzero.errors import AcceleratorError, ConfigError, warn
from anyzero.hal.accelerator import Accelerator
from anyzero.mesh.model_specs import ModelSpecs
from anyzero.optim.probe.needs import require_fit_for_boxes
from anyzero.zero.early_shard import early_shard_of
from anyzero.zero.owners import owner_of, shape_of
from anyzero.zero.params.placeholder import is_placeholder
from anyzero.zero.plan.policy import DTYPES
from anyzero.zero.plan.precision import check_autocast

_EACH_HOSTS_OWN = {"checkpoint": {"auto_dir"}}
_SHARED_SECTIONS = set(
    "zero_optimization bf16 fp16 torch_autocast data_types communication_data_type "
    "gradient_clipping optimizer scheduler broadcast_buffers ranks_may_diverge "
    "sparse_gradients gradient_allreduce_op managed_gradient_accumulation hybrid_engine "
    "weight_quantization "
    "tensor_parallel sequence_parallel_size expert_parallel pipeline".split()
)


def trainable_parameters(model: nn.Module, optimizer: Optimizer | None) -> dict[torch.Tensor, int]:
    """Each parameter that will be trained, with the index of its group."""
    in_model, trainable = set(model.parameters()), {}
    for index, group in enumerate(_groups_of(optimizer)):
        for parameter in group["params"]:
            if parameter not in in_model:
                raise ConfigError(
                    f"The optimizer's group {index} has a tensor of shape "
                    f"{tuple(shape_of(parameter))} that is not a parameter of the model. "
                    "Register it on the model, and build the optimizer after the model is complete."
                )
            if parameter.requires_grad:
                trainable[parameter] = index
    return trainable


def check_model(
    model: nn.Module, config: Config, accelerator: Accelerator, may_be_meta: bool = False
) -> None:
    for name in ("bf16", "fp16"):
        if getattr(config, name).enabled and DTYPES[name] not in accelerator.supported_dtypes():
            raise AcceleratorError(
                f"This {accelerator.device_name()} device has no {name}. "
                f"Set {name}.enabled to false."
            )
    if config.torch_autocast.enabled:
        check_autocast(config, accelerator.device_type)
    first_at: dict[tuple[torch.device, int], str] = {}
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter) or (parameter.is_meta and not may_be_meta):
            raise ConfigError(f"{name} has no values yet. Materialise the model before initialize.")
        if hasattr(parameter, "device_mesh"):  # importing DTensor takes a second
            raise ConfigError(
                f"{name} is a DTensor. Make its local tensor the parameter, and describe that in "
                "param_specs=."
            )
        if (early := early_shard_of(parameter)) and early.summons:
            raise ConfigError(
                f"{name} is still inside GatheredParameters. "
                "Call initialize after the `with` block."
            )
        if is_placeholder(parameter) and not owner_of(parameter):
            raise ConfigError(
                f"{name} lost its values in an initialize that failed. Build the model again."
            )
        if not owner_of(parameter) and parameter.is_inference():
            raise ConfigError(f"{name} was made under inference_mode. Use no_grad to build it.")
        if parameter.is_complex() or parameter.layout != torch.strided:
            raise ConfigError(f"{name} is complex or sparse. Store it as a dense, real tensor.")
        address = (parameter.device, parameter.data_ptr())
        if (
            parameter.numel()
            and not parameter.is_meta
            and first_at.setdefault(address, name) != name
        ):
            raise ConfigError(
                f"{first_at[address]} and {name} are two parameters over the same memory, which "
                "sharding would separate. Tie them by assigning the parameter, not its .data."
            )


def check_optimizer(optimizer: Optimizer | None, specs: ModelSpecs, device: torch.device) -> None:
    if optimizer and specs.splits:
        require_fit_for_boxes(optimizer, device)


def check_scheduler(scheduler: Any, optimizer: Optimizer | None) -> None:
    """A schedule writes to the groups of the optimizer that it was made for, and to no others."""
    driven = getattr(scheduler, "optimizer", None)
    if optimizer is None or not isinstance(scheduler, LRScheduler) or driven is None:
        return
    if not set(map(id, driven.param_groups)) & set(map(id, optimizer.param_groups)):
        warn(
            "lr_scheduler= was made for another optimizer, so it will not change this engine's "
            "rates. Pass that optimizer too, or a function from the optimizer to a scheduler."
        )


def shared_facts(
    model: nn.Module,
    specs: ModelSpecs,
    optimizer: Optimizer | None,
    trainable: dict[torch.Tensor, int],
    config: Config,
    batch_sizes: BatchSizes,
) -> Iterator[str]:
    """What every rank must agree on, for its collectives and its arithmetic to match."""
    yield f"the optimizer {type(optimizer).__name__}"
    yield f"gradient_accumulation_steps {batch_sizes.accumulation_steps}"
    yield from _settings(config.model_dump(include=_SHARED_SECTIONS))
    yield f"checkpoint.tag_validation {config.checkpoint.tag_validation}"
    if config.checkpoint.auto_dir:
        yield "a checkpoint.auto_dir"
        yield from _settings(config.model_dump(include={"checkpoint"}, exclude=_EACH_HOSTS_OWN))
    tensors = (*model.named_parameters(), *model.named_buffers())
    yield from parameter_facts(tensors, specs, optimizer, trainable)


def parameter_facts(
    tensors: Iterable[tuple[str, torch.Tensor]],
    specs: ModelSpecs,
    optimizer: Optimizer | None,
    trainable: dict[torch.Tensor, int],
) -> Iterator[str]:
    """Those of the shared facts that a script may change after `initialize`."""
    for index, group in enumerate(_groups_of(optimizer)):
        yield from _settings({f"the optimizer's group {index}": group})
    for name, tensor in tensors:
        role = f"in group {trainable[tensor]}" if tensor in trainable else "not trained"
        role += ", from zero.Init" if early_shard_of(tensor) else ""
        role += f", {spec}" if (spec := specs.describe(tensor)) else ""
        shape = specs.splits[tensor].shape if tensor in specs.splits else tuple(shape_of(tensor))
        yield f"{name} ({shape}, {tensor.dtype}, {role})"


def _groups_of(optimizer: Optimizer | None) -> list[dict[str, Any]]:
    return optimizer.param_groups if optimizer else []


def _settings(section: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in sorted(section.items()):
        if isinstance(value, dict):
            yield from _settings(value, f"{prefix}{key}.")
        elif isinstance(value, float | int | str | tuple | None) and not key.endswith("_path"):
            yield f"{prefix}{key} {value}"
