"""`initialize`: check everything first, and only then take over the model."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from anyzero.comm import Group
from anyzero.comm.process_group import DEFAULT_PORT, init_distributed, require_one_backend
from anyzero.config import BatchSizes, ConfigSource, parse_config, read_config
from anyzero.engine import activations as checkpointing
from anyzero.engine import monitor
from anyzero.engine.engine import Engine
from anyzero.engine.initialization.arguments import choose_optimizer, data_loader, one_config
from anyzero.engine.initialization.checks import check_model, shared_facts, trainable_parameters
from anyzero.engine.initialization.groups import with_groups
from anyzero.engine.initialization.offloading import check_folders, suited_to
from anyzero.errors import ConfigError
from anyzero.hal.accelerator import get_accelerator
from anyzero.hal.plugins.selection import refuse_accidental_host, selected_backend
from anyzero.optim.from_config.factory import build_scheduler
from anyzero.optim.optimizer import ShardedOptimizer, optimizer_of
from anyzero.optim.probe.elementwise import require_elementwise
from anyzero.optim.rules.kernels import load_kernels
from anyzero.zero.consensus import failing_together, require_same
from anyzero.zero.grid import Grid
from anyzero.zero.joining import meet_earlier_engines, settle_agreement
from anyzero.zero.model import ShardedModel
from anyzero.zero.owners import sharded_param_of
from anyzero.zero.plan.blueprint import Blueprint
from anyzero.zero.plan.policy import Policy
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
    *,
    process_group: Group = None,
) -> tuple[Engine, Any, DataLoader[Any] | None, Any]:
    """Shard a model over the ranks, and return (engine, optimizer, data loader, scheduler).

    Every rank must call it, and all start from rank 0's weights and buffers. `optimizer` and
    `lr_scheduler` take the place of the config's, and either may be a function that makes one.
    With a `process_group`, only its ranks take part.
    """
    refuse_accidental_host(selected_backend())
    init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    if dist.get_rank(process_group) < 0:
        raise ConfigError(f"Rank {dist.get_rank()} is not in process_group=, so it has no engine.")
    transport = Transport(get_accelerator(), process_group)
    meet_earlier_engines(transport, "initialize()")
    require_one_backend(transport.coordinator)
    with failing_together(transport):
        if not isinstance(model, nn.Module):
            raise ConfigError(f"model= must be a torch.nn.Module, not {type(model).__name__}.")
        if mpu is not None or mesh_param is not None:
            raise ConfigError("mpu= and mesh_param= ask for model parallelism, which is not built.")
        document = read_config(one_config(args, config, config_params))
        settings = parse_config(document | ({"scheduler": None} if lr_scheduler else {}))
        batch_sizes = BatchSizes.resolve(settings, transport.ranks)
        policy = Policy(settings, batch_sizes.accumulation_steps, transport.device.type == "cpu")
        monitor.check(settings, transport.rank)
        loader = data_loader(training_data, collate_fn, batch_sizes, settings, process_group)
        optimizer = choose_optimizer(optimizer, model, model_parameters, settings)
        trainable = trainable_parameters(model, optimizer)
        check_model(model, settings, transport.accelerator)
        if optimizer and policy.shards_optimizer:
            require_elementwise(optimizer, transport.device)
        policy = with_groups(suited_to(policy, optimizer), transport.ranks)
        kernels = load_kernels(transport.accelerator, optimizer)
        if lr_scheduler is None:
            lr_scheduler = build_scheduler(settings, optimizer)
    require_same(transport, list(shared_facts(model, optimizer, trainable, settings, batch_sizes)))
    _take_from_other_engines(model)
    blueprint = Blueprint(model, trainable, policy, transport.ranks)
    check_folders(blueprint, kernels, transport)

    checkpointing._apply_config(settings.activation_checkpointing)
    settle_agreement(transport, settings.ranks_may_diverge)
    if policy.group_size:
        transport.grid = Grid.of_all_ranks(policy.group_size)
    with transport.together("initialize()"):
        sharded = ShardedModel(model, blueprint, transport)
        stepper = ShardedOptimizer(optimizer, sharded, kernels) if optimizer else None
    transport.accelerator.empty_cache()  # of the memory that the weights came in
    if callable(lr_scheduler) and not inspect.ismethod(getattr(lr_scheduler, "step", None)):
        lr_scheduler = lr_scheduler(optimizer)
    engine = Engine(model, sharded, stepper, lr_scheduler, batch_sizes, document)
    return engine, stepper, loader, lr_scheduler


def _take_from_other_engines(model: nn.Module) -> None:
    parameters = set(model.parameters())
    for parameter in model.parameters():
        if placement := sharded_param_of(parameter):
            if optimizer := optimizer_of(placement.model):
                optimizer.release()
            placement.model.dissolve(staying_sharded=parameters)
