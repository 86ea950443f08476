"""What must hold of the model and the optimizer before they are sharded."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.optim import Optimizer

from anyzero.accelerator import Accelerator
from anyzero.config import BatchSizes, Config
from anyzero.errors import AcceleratorError, ConfigError


def trainable_parameters(model: nn.Module, optimizer: Optimizer | None) -> dict[torch.Tensor, int]:
    """Each parameter that will be trained, with the index of its group."""
    in_model, trainable = set(model.parameters()), {}
    for index, group in enumerate(optimizer.param_groups if optimizer else []):
        for parameter in group["params"]:
            if parameter not in in_model:
                raise ConfigError(
                    f"The optimizer's group {index} has a tensor of shape {tuple(parameter.shape)} "
                    "that is not a parameter of the model. Register it on the model, and build "
                    "the optimizer after the model is complete."
                )
            if parameter.requires_grad:
                trainable[parameter] = index
    return trainable


def check_model(model: nn.Module, config: Config, accelerator: Accelerator) -> None:
    if config.bf16.enabled and not accelerator.is_bf16_supported():
        raise AcceleratorError(
            f"This {accelerator.device_name()} device has no bf16. Set bf16.enabled to false."
        )
    first_at: dict[tuple[torch.device, int], str] = {}
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ConfigError(f"{name} has no values yet. Materialise the model before initialize.")
        if parameter.is_complex() or parameter.layout != torch.strided:
            raise ConfigError(f"{name} is complex or sparse. Store it as a dense, real tensor.")
        address = (parameter.device, parameter.data_ptr())
        if parameter.numel() and first_at.setdefault(address, name) != name:
            raise ConfigError(
                f"{first_at[address]} and {name} are two parameters over the same memory, which "
                "sharding would separate. Tie them by assigning the parameter, not its .data."
            )


def shared_facts(
    model: nn.Module,
    optimizer: Optimizer | None,
    trainable: dict[torch.Tensor, int],
    config: Config,
    batch_sizes: BatchSizes,
) -> Iterator[str]:
    """What every rank must agree on, for its collectives and its arithmetic to match."""
    zero = config.zero_optimization
    yield f"the optimizer {type(optimizer).__name__}"
    for key in (
        "stage",
        "param_persistence_threshold",
        "model_persistence_threshold",
        "max_live_parameters",
    ):
        yield f"{key} {getattr(zero, key)}"
    yield f"gradient_accumulation_steps {batch_sizes.accumulation_steps}"
    yield f"bf16.enabled {config.bf16.enabled}"
    for key in ("gradient_clipping", "communication_data_type", "data_types"):
        yield f"{key} {getattr(config, key)}"
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        role = f"in group {trainable[tensor]}" if tensor in trainable else "not trained"
        yield f"{name} ({tuple(tensor.shape)}, {tensor.dtype}, {role})"
