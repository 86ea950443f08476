"""`initialize`: check everything first, and only then take over the model."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from anyzero._torch_private import default_store
from anyzero.accelerator import get_accelerator
from anyzero.accelerator.current import selected_backend
from anyzero.comm.process_group import DEFAULT_PORT, init_distributed
from anyzero.comm.roll_call import require_one_backend
from anyzero.config import BatchSizes, ConfigSource, parse_config, read_config
from anyzero.engine import Engine
from anyzero.errors import ConfigError
from anyzero.initialization.arguments import choose_optimizer, data_loader, one_config
from anyzero.initialization.checks import check_model, shared_facts, trainable_parameters
from anyzero.optim.elementwise import require_elementwise
from anyzero.optim.kernels import load_kernels
from anyzero.optim.sharded_optimizer import ShardedOptimizer
from anyzero.plugins.selection import refuse_accidental_host
from anyzero.zero.consensus import failing_together, require_same
from anyzero.zero.policy import Policy
from anyzero.zero.registry import placement_of
from anyzero.zero.sharded_model import ShardedModel
from anyzero.zero.transport import Transport

__all__ = ["initialize"]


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
    require_one_backend(default_store(), transport.rank, transport.ranks, selected_backend().name)
    with failing_together(transport):
        if not isinstance(model, nn.Module):
            raise ConfigError(f"model= must be a torch.nn.Module, not {type(model).__name__}.")
        if mpu is not None or mesh_param is not None:
            raise ConfigError("mpu= and mesh_param= ask for model parallelism, which is not built.")
        document = read_config(one_config(args, config, config_params))
        settings = parse_config(document | ({"scheduler": None} if lr_scheduler else {}))
        batch_sizes = BatchSizes.resolve(settings, transport.ranks)
        policy = Policy(settings, accumulates=batch_sizes.accumulation_steps > 1)
        kernels = load_kernels(transport.accelerator)
        loader = data_loader(training_data, collate_fn, batch_sizes, settings)
    for parameter in model.parameters():
        if placement := placement_of(parameter):
            placement.model.dissolve()
    with failing_together(transport):
        optimizer = choose_optimizer(optimizer, model, model_parameters, settings)
        trainable = trainable_parameters(model, optimizer)
        check_model(model, settings, transport.accelerator)
        if optimizer and policy.shards_optimizer:
            require_elementwise(optimizer, transport.device)
    require_same(transport, list(shared_facts(model, optimizer, trainable, settings, batch_sizes)))

    sharded = ShardedModel(model, trainable, policy, transport)
    stepper = ShardedOptimizer(optimizer, sharded, kernels) if optimizer else None
    if callable(lr_scheduler) and not inspect.ismethod(getattr(lr_scheduler, "step", None)):
        lr_scheduler = lr_scheduler(optimizer)
    engine = Engine(model, sharded, stepper, lr_scheduler, batch_sizes, document)
    return engine, stepper, loader, lr_scheduler
