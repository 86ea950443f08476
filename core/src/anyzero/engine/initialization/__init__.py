"""`initialize`: check everything first, and only then take over the model."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from anyzero.comm import Group
from anyzero.comm.process_group import DEFAULT_PORT, init_distributed, require_one_backend
from anyzero.config import BatchSizes, ConfigSource, parse_config, read_config
from anyzero.engine import activations, monitor, trials
from anyzero.engine.activations.blocks import modules_to_recompute, recompute
from anyzero.engine.boundaries import BoundaryCheck
from anyzero.engine.data.feed import Feed
from anyzero.engine.data.loader import ResumableLoader
from anyzero.engine.data.sources import make_source
from anyzero.engine.engine import Engine
from anyzero.engine.initialization.accelerate_state import adapt_load_state
from anyzero.engine.initialization.arguments import choose_optimizer, data_loader, one_config
from anyzero.engine.initialization.checks import (
    check_model,
    check_optimizer,
    check_scheduler,
    shared_facts,
    trainable_parameters,
)
from anyzero.engine.initialization.cutting import StartValues, Weights
from anyzero.engine.initialization.layer_specs import specs_of_layers
from anyzero.engine.initialization.megatron import check_guessed_specs, specs_from_attributes
from anyzero.engine.initialization.meshes import (
    GivenMesh,
    check_splits,
    one_mesh,
    runs_one_program,
    shape_of_mesh,
    warn_of_forgotten_specs,
    with_replicas,
)
from anyzero.engine.initialization.offloading import claim_tiers, suited_to
from anyzero.engine.initialization.placement import move_own_state
from anyzero.engine.initialization.replanning import replan
from anyzero.engine.initialization.resumption import check_auto_dir, close_earlier_runs
from anyzero.engine.initialization.splitting import plan_splits
from anyzero.engine.initialization.tensor_requests import requested_mpu, with_requested_size
from anyzero.engine.monitor.progress import offer_other_rank_counts
from anyzero.engine.pipeline.engine import PipelineEngine
from anyzero.errors import ConfigError
from anyzero.hal.accelerator import get_accelerator
from anyzero.hal.plugins.selection import refuse_accidental_host, selected_backend
from anyzero.mesh.axes import DATA_AXES
from anyzero.mesh.coordinator import Coordinator
from anyzero.mesh.mesh import Mesh
from anyzero.mesh.model_specs import ModelSpecs
from anyzero.mesh.named_groups import name_groups
from anyzero.mesh.param_spec import ParamSpec
from anyzero.mesh.shard_group import ShardGroup
from anyzero.optim.from_config.factory import build_scheduler
from anyzero.optim.one_bit.checks import check_one_bit
from anyzero.optim.optimizer import ShardedOptimizer, optimizer_of
from anyzero.optim.outcome import settle_all
from anyzero.optim.rules.kernels import load_kernels
from anyzero.optim.rules.narrow import check_narrow_state
from anyzero.parallel.experts.requests import with_layers_expert_size
from anyzero.parallel.pipeline.layers import LayerSequence
from anyzero.zero.agreement.joining import agreement_of, meet_earlier_engines
from anyzero.zero.attributes import intercept_attributes
from anyzero.zero.init.context import finish_construction
from anyzero.zero.model import ShardedModel
from anyzero.zero.plan.blueprint import Blueprint
from anyzero.zero.plan.encodings import warn_if_nothing_is_rounded
from anyzero.zero.plan.policy import Policy
from anyzero.zero.plan.residency import check_generation_budget
from anyzero.zero.quantised.model import prepare_quantised
from anyzero.zero.redirects import redirect_modules, separate_state_for_writers
from anyzero.zero.sharded_param import ShardedParam, sharded_param_of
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
    mesh: GivenMesh = None,
    param_specs: Mapping[torch.Tensor, ParamSpec] | None = None,
    checkpoint: Weights = None,
) -> tuple[Engine, Any, DataLoader[Any] | ResumableLoader | None, Any]:
    """Shard a model over the ranks, and return (engine, optimizer, data loader, scheduler).

    Every rank must call it, and all start from rank 0's weights and buffers. `optimizer` and
    `lr_scheduler` take the place of the config's, and either may be a function that makes one.
    With a `process_group`, only its ranks take part.

    `mesh` arranges the ranks along named axes, and is a `DeviceMesh` or a dict of sizes.
    `param_specs` describes each parameter or buffer that the caller has split over those axes.
    An `mpu` in Megatron's style does for both, and `mesh_param` is the sizes (data, sequence).

    `checkpoint` is the path of weights to start from, for a model that may be on the meta device.
    """
    refuse_accidental_host(selected_backend())
    init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    if dist.get_rank(process_group) < 0:
        raise ConfigError(f"Rank {dist.get_rank()} is not in process_group=, so it has no engine.")
    settle_all()  # the optimizer may be an earlier engine's
    accelerator = get_accelerator()
    device = torch.device(accelerator.current_device_name())
    meet_earlier_engines(process_group, "initialize()")
    coordinator = Coordinator.of(process_group)
    require_one_backend(coordinator)
    with coordinator.failing_together():
        document = read_config(one_config(args, config, config_params))
        if trials.current:
            document = trials.current.configure(document, has_optimizer=optimizer is not None)
        document = with_layers_expert_size(with_requested_size(document, model), model)
        settings = parse_config(document | ({"scheduler": None} if lr_scheduler else {}))
        offer_other_rank_counts(settings, dist.get_world_size())
        if not isinstance(model, nn.Module):
            raise ConfigError(f"model= must be a torch.nn.Module, not {type(model).__name__}.")
        mpu = requested_mpu(model, settings, mpu)
    if mesh is None and isinstance(model, LayerSequence):
        mesh = model.mesh_sizes
    mesh, callers_groups = one_mesh(mesh, mpu, mesh_param, settings, process_group, coordinator)
    shape = shape_of_mesh(mesh, settings, process_group, coordinator)
    finish_construction(model)
    if mpu is not None and "tp" not in settings.parallel_sizes:
        param_specs = specs_from_attributes(model, param_specs, shape, coordinator)
    elif isinstance(model, LayerSequence) and "tp" in model.mesh_sizes:
        param_specs = specs_of_layers(model, param_specs, shape, coordinator)

    # What each rank can check by itself.
    with coordinator.failing_together():
        resumes = training_data is not None and settings.has_resumable_loader
        batch_sizes = BatchSizes.resolve(settings, shape.size_of(DATA_AXES), may_be_uneven=resumes)
        monitor.check(settings, coordinator.rank)
        prepare_quantised(model, settings, device)
        start = StartValues(model, settings, checkpoint)
        optimizer = choose_optimizer(optimizer, model, model_parameters, settings)
        start.drop_untied(optimizer)
        trainable = trainable_parameters(model, optimizer)
        check_model(model, settings, accelerator, may_be_meta=start.fills_meta)
        policy = Policy(
            settings,
            batch_sizes.accumulation_steps,
            device_is_host=device.type == "cpu",
            default_bucket_size=accelerator.default_bucket_size(),
        )
        shape, policy = with_replicas(shape, suited_to(policy, optimizer), process_group)
        splits = plan_splits(model, settings, shape, coordinator.rank, mpu or mesh_param)
        specs = ModelSpecs(shape, settings.gradient_allreduce_op == "sum", splits.repeats_loss)
        splits.describe(specs, param_specs)
        check_one_bit(optimizer, settings, specs)
        may_diverge = settings.ranks_may_diverge and not runs_one_program(shape, specs)
        # The board could not tell the caller's collectives on these groups from its own.
        job_mesh = Mesh(shape, process_group, [] if may_diverge else callers_groups)
        check_splits(model, specs, job_mesh, splits.uncut)
        start.check(splits.uncut, specs)
        check_guessed_specs(model, param_specs, optimizer, device)
        check_narrow_state(settings, optimizer)
        check_optimizer(optimizer, specs, device)
        check_scheduler(lr_scheduler, optimizer)
        check_auto_dir(settings, model, trains=optimizer is not None)
        recomputed = modules_to_recompute(model, settings.activation_checkpointing)
        loader = data_loader(training_data, collate_fn, batch_sizes, settings, job_mesh)
        kernels = load_kernels(accelerator, optimizer)
        if lr_scheduler is None:
            lr_scheduler = build_scheduler(settings, optimizer)

    # What they must check together.
    facts = shared_facts(model, specs, optimizer, trainable, settings, batch_sizes)
    coordinator.require_same(list(facts), "Give every rank the same model and config.")
    specs.compare_boxes(coordinator)
    if trials.current:
        job = model, optimizer, settings, batch_sizes, shape, mesh is not None, coordinator
        trials.current.inspect(trials.Job(*job))
    source = None
    if resumes:
        source = make_source(training_data, collate_fn, model, settings, batch_sizes, coordinator)
    if not splits.specs:
        warn_of_forgotten_specs(model, specs, job_mesh)
    groups = {d: ShardGroup(job_mesh, d, policy.replicates_weights) for d in specs.distributions}
    name_groups(job_mesh, mpu)
    close_earlier_runs(model)
    _take_from_other_engines(model)
    intercept_attributes()
    transport = Transport(accelerator, job_mesh, agreement_of(process_group, may_diverge))
    recompute(recomputed, settings.activation_checkpointing)
    splits.carry_out(start, specs, transport, optimizer)
    with coordinator.failing_together():
        move_own_state(model, device)
    blueprint = Blueprint(model, trainable, policy, specs)
    check_generation_budget(blueprint)
    warn_if_nothing_is_rounded(policy, [flat.rounds for flat in blueprint.flats])
    tiers = claim_tiers(blueprint, kernels, coordinator, accelerator)

    activations._apply_config(settings.activation_checkpointing)
    with transport.together("initialize()"):
        sharded = ShardedModel(
            model, blueprint, groups, transport, tiers, optimizer, replan, ShardedParam
        )
        redirect_modules(model)
        stepper = ShardedOptimizer(optimizer, sharded, kernels) if optimizer else None
    accelerator.empty_cache()  # of the memory that the weights came in
    if callable(lr_scheduler) and not inspect.ismethod(getattr(lr_scheduler, "step", None)):
        lr_scheduler = lr_scheduler(optimizer)
    feed = Feed(settings, batch_sizes, job_mesh.data_rank, sharded.accumulation, optimizer)
    feed.plain_loader = None if source else loader
    if source:
        feed.attach(source, is_pipeline=splits.staged is not None)
    parts = model, sharded, stepper, lr_scheduler, document, feed
    if splits.staged is None:
        is_split = runs_one_program(shape, specs)
        engine = Engine(*parts, BoundaryCheck(sharded, splits.kinds) if is_split else None)
    else:
        engine = PipelineEngine(*parts, staged=splits.staged, repeats_loss=splits.repeats_loss)
    separate_state_for_writers(engine)
    adapt_load_state()
    if trials.current:
        trials.current.watch(engine)
    engine._resume()
    return engine, stepper, feed.any_loader, lr_scheduler


def _take_from_other_engines(model: nn.Module) -> None:
    parameters = set(model.parameters())
    for parameter in model.parameters():
        if owner := sharded_param_of(parameter):
            if optimizer := optimizer_of(owner.model):
                optimizer.release()
            owner.model.dissolve(staying_sharded=parameters)
