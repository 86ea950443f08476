"""`initialize`: check everything first, and only then take over the model."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from anyzero.accelerator import Accelerator, get_accelerator
from anyzero.accelerator.current import selected_backend
from anyzero.comm.process_group import DEFAULT_PORT, init_distributed
from anyzero.config import BatchSizes, Config, ConfigSource, parse_config, read_config
from anyzero.engine import Engine
from anyzero.errors import AcceleratorError, ConfigError
from anyzero.optim.elementwise import require_elementwise
from anyzero.optim.factory import build_optimizer
from anyzero.optim.kernels import load_kernels
from anyzero.optim.sharded_optimizer import ShardedOptimizer
from anyzero.plugins.selection import refuse_accidental_host
from anyzero.zero.consensus import failing_together, require_same
from anyzero.zero.policy import Policy
from anyzero.zero.registry import placement_of
from anyzero.zero.sharded_model import ShardedModel
from anyzero.zero.transport import Transport


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable[[Any], Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Dataset[Any] | None = None,
    lr_scheduler: Any = None,
    distributed_port: int = DEFAULT_PORT,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: ConfigSource | None = None,
    mesh_param: Any = None,
    config_params: ConfigSource | None = None,
) -> tuple[Engine, Any, DataLoader[Any] | None, Any]:
    """Shard a model over the ranks, and return (engine, optimizer, data loader, scheduler).

    Every rank must call it, and all start from rank 0's weights and buffers. `optimizer` and
    `lr_scheduler` take the place of the config's, and either may be a function that makes one.
    """
    refuse_accidental_host(selected_backend())
    init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    transport = Transport(get_accelerator())
    with failing_together(transport):
        if not isinstance(model, nn.Module):
            raise ConfigError(f"model= must be a torch.nn.Module, not {type(model).__name__}.")
        if mpu is not None or mesh_param is not None:
            raise ConfigError("mpu= and mesh_param= ask for model parallelism, which is not built.")
        document = read_config(_one_config(args, config, config_params))
        settings = parse_config(document | ({"scheduler": None} if lr_scheduler else {}))
        batch_sizes = BatchSizes.resolve(settings, transport.ranks)
        policy = Policy(settings, accumulates=batch_sizes.accumulation_steps > 1)
        optimizer = _choose_optimizer(optimizer, model, model_parameters, settings)
        trainable = _trainable_parameters(model, optimizer)
        _check_model(model, settings, transport.accelerator)
        if optimizer and policy.shards_optimizer:
            require_elementwise(optimizer, transport.device)
        kernels = load_kernels(transport.accelerator)
        loader = _data_loader(training_data, collate_fn, batch_sizes, settings)

    for parameter in model.parameters():
        if placement := placement_of(parameter):
            placement.model.dissolve()
    require_same(transport, list(_facts(model, optimizer, trainable, settings, batch_sizes)))
    sharded = ShardedModel(model, trainable, policy, transport)
    stepper = ShardedOptimizer(optimizer, sharded, kernels) if optimizer else None
    if callable(lr_scheduler) and not hasattr(lr_scheduler, "step"):
        lr_scheduler = lr_scheduler(optimizer)
    engine = Engine(model, sharded, stepper, lr_scheduler, batch_sizes, document)
    return engine, stepper, loader, lr_scheduler


def _one_config(args: Any, *given: ConfigSource | None) -> ConfigSource:
    passed = next((source for source in given if source is not None), None)
    in_args = getattr(args, "deepspeed_config", None) or getattr(args, "deepscale_config", None)
    if passed is not None and in_args is not None and passed != in_args:
        raise ConfigError("Both config= and args.deepspeed_config give a config. Keep one.")
    if (source := in_args if passed is None else passed) is None:
        raise ConfigError("initialize needs config=, a dict or a path, or args.deepspeed_config.")
    return source


def _choose_optimizer(
    given: Any, model: nn.Module, parameters: Iterable[Any] | None, config: Config
) -> Optimizer | None:
    parameters = model.parameters() if parameters is None else parameters
    if given is None:
        return build_optimizer(config, list(parameters)) if config.optimizer.type else None
    if isinstance(given, ShardedOptimizer):
        raise ConfigError("optimizer= belongs to another engine. Pass a new torch optimizer.")
    optimizer = given(list(parameters)) if callable(given) else given
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(f"optimizer= must be a torch optimizer, not {type(optimizer).__name__}.")
    return optimizer


def _trainable_parameters(model: nn.Module, optimizer: Optimizer | None) -> dict[torch.Tensor, int]:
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


def _check_model(model: nn.Module, config: Config, accelerator: Accelerator) -> None:
    if config.bf16.enabled and not accelerator.is_bf16_supported():
        raise AcceleratorError(
            f"This {accelerator.device_name()} device has no bf16. Set bf16.enabled to false."
        )
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ConfigError(f"{name} has no values yet. Materialise the model before initialize.")
        if parameter.is_complex() or parameter.layout != torch.strided:
            raise ConfigError(f"{name} is complex or sparse. Store it as a dense, real tensor.")


def _facts(
    model: nn.Module,
    optimizer: Optimizer | None,
    trainable: dict[torch.Tensor, int],
    config: Config,
    batch_sizes: BatchSizes,
) -> Iterator[str]:
    """What every rank must agree on, for its collectives and its arithmetic to match."""
    zero = config.zero_optimization
    yield f"the accelerator {selected_backend().name}"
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


def _data_loader(
    dataset: Dataset[Any] | None,
    collate_fn: Callable[[list[Any]], Any] | None,
    batch_sizes: BatchSizes,
    config: Config,
) -> DataLoader[Any] | None:
    if dataset is None:
        return None
    if isinstance(dataset, IterableDataset):
        raise ConfigError("training_data= needs a dataset with a length. Load a stream yourself.")
    return DataLoader(
        dataset,
        batch_sizes.micro,
        sampler=DistributedSampler(dataset),
        collate_fn=collate_fn,
        drop_last=config.dataloader_drop_last,
    )
