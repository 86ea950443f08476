"""The members that DeepSpeed's engine and optimizer have, and ours have no need of.

`importer` sends here each name that an engine, its model or its optimizer does not have.
"""

from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from anyzero.compat import generation, groups
from anyzero.compat.configs import DeepSpeedConfig
from anyzero.compat.data.members import DataMembers
from anyzero.compat.moe.utils import has_moe_layers
from anyzero.compat.monitors import MonitorMaster, ThroughputTimer
from anyzero.compat.pipe.members import PipelineMembers
from anyzero.engine import offloaded_states
from anyzero.engine.engine import Engine
from anyzero.engine.pipeline.engine import PipelineEngine
from anyzero.errors import warn
from anyzero.mesh.named_groups import NamedGroups, groups_of_mesh
from anyzero.optim.optimizer import ShardedOptimizer
from anyzero.zero.offload.state_offloader import State
from anyzero.zero.plan.precision import low_precision


def _getters(names: str, prefix: str = "", section: str = "") -> dict[str, str]:
    return {prefix + name: section + name for name in names.split()}


# Each of the engine's methods that only reads the config, and where DeepSpeedConfig has its value.
GETTERS = {
    **_getters(
        "dataloader_drop_last dump_state gradient_predivide_factor load_universal_checkpoint "
        "log_level managed_gradient_accumulation memory_breakdown optimizer_params scheduler_name "
        "scheduler_params steps_per_print torch_autocast_dtype torch_autocast_enabled "
        "use_node_local_storage wall_clock_breakdown zero_allow_untested_optimizer "
        "zero_force_ds_cpu_optimizer"
    ),
    **_getters(
        "allgather_bucket_size allgather_partitions contiguous_gradients elastic_checkpoint "
        "ignore_unused_parameters legacy_stage1 load_from_fp32_weights max_live_parameters "
        "max_reuse_distance model_persistence_threshold module_granularity_threshold "
        "offload_optimizer offload_param overlap_comm param_persistence_threshold "
        "prefetch_bucket_size reduce_bucket_size reduce_scatter round_robin_gradients "
        "sub_group_size",
        prefix="zero_",
        section="zero_config.",
    ),
    **_getters(
        "zero_hpz_partition_size zero_quantized_gradients zero_quantized_nontrainable_weights "
        "zero_quantized_weights",
        section="zero_config.",
    ),
    **_getters(
        "detailed enabled module_depth output_file profile_step top_modules",
        prefix="flops_profiler_",
        section="flops_profiler_config.",
    ),
    "fp16_auto_cast": "float16_config.auto_cast",
    "loss_scale": "float16_config.loss_scale",
}

# The methods that ask whether a system is running which anyzero does not have.
NEVER_ON = (
    "amp_enabled autotuning_enabled is_deepcompile_active is_deepcompile_enabled pld_enabled"
).split()

# Members that are not built, under what to do instead. Any other name gets a general message.
_ENGINE_LACKS = {
    "DeepCompile is not built. engine.compile() runs torch.compile on each block.": (
        "get_compile_time register_compile_pass"
    ),
    "Keep the loader that initialize returns, or make a DataLoader.": "deepspeed_io",
    "Only a pipeline has it. Set pipeline.split, or call forward, backward and step.": (
        "eval_batch train_batch"
    ),
    'Switch on "wall_clock_breakdown" in the config.': "get_wall_clock_timers timers",
}
_OPTIMIZER_LACKS = {
    "Read and write state with the safe_get and safe_set calls of anyzero.utils.": (
        "averaged_gradients bit16_groups fp16_groups fp32_partitioned_groups_flat "
        "single_partition_of_fp32_groups"
    ),
    "Call engine.backward.": "backward",
}


class EngineMembers:
    """DeepSpeed's other members of an engine. One is made for each look-up."""

    pipeline_parallelism = False
    sparse_tensor_module_names = frozenset[str]()

    def __init__(self, engine: Engine) -> None:
        self._engine, self._policy = engine, engine._sharded.policy

    @property
    def _config(self) -> DeepSpeedConfig:
        engine = self._engine
        return DeepSpeedConfig._of(engine.config, engine._settings, engine._batch_sizes)

    # ---- Watching a run --------------------------------------------------------------------------

    @property
    def monitor(self) -> MonitorMaster:
        enabled = self._config.monitor_config.enabled
        return MonitorMaster._sharing(self._engine._monitor.writers, enabled)

    @property
    def tput_timer(self) -> ThroughputTimer:
        engine = self._engine
        timer = ThroughputTimer(engine._monitor.pace, engine.train_batch_size())
        vars(engine)["tput_timer"] = timer  # it counts epochs, so there must be only one
        return timer

    # ---- Memory ----------------------------------------------------------------------------------

    def empty_partition_cache(self) -> None:
        generation.empty_partition_cache(self._engine._sharded)

    # ---- Ranks -----------------------------------------------------------------------------------

    @property
    def _groups(self) -> NamedGroups:
        return groups_of_mesh(self._engine._sharded.transport.mesh)

    @property
    def mpu(self) -> Any:
        """The script's own, or `utils.groups` if the config has split the tensors."""
        return self._groups.mpu or (groups if self.autotp_size() > 1 else None)

    @property
    def data_parallel_group(self) -> Any:
        return self._groups.group("data")

    @property
    def seq_data_parallel_group(self) -> Any:
        return self._groups.group("sequence_data")

    @property
    def seq_parallel_group(self) -> Any:
        return self._groups.group("sequence") if self.sequence_parallel_size > 1 else None

    @property
    def has_moe_layers(self) -> bool:
        return has_moe_layers(self._engine.module)[0]

    @property
    def expert_parallel_group(self) -> dict[str, Any]:
        return groups.by_expert_name(self._groups, "expert")

    @property
    def expert_data_parallel_group(self) -> dict[str, Any]:
        return groups.by_expert_name(self._groups, "expert_data")

    @property
    def mp_world_size(self) -> int:
        return self._engine.world_size // self._engine.dp_world_size

    @property
    def sequence_parallel_size(self) -> int:
        return self._groups.size("sequence")

    @property
    def seq_dp_world_size(self) -> int:
        return self._groups.size("sequence_data")

    def get_sequence_parallel_group(self) -> Any:
        return self.seq_parallel_group

    def get_tensor_parallel_rank(self) -> int:
        return self._groups.rank("tensor")

    get_model_parallel_rank = get_tensor_parallel_rank

    def get_data_parallel_rank(self) -> int:
        return self._engine.dp_rank

    def allreduce_gradients(self, bucket_size: int | None = None) -> None:
        """There is nothing left to do: gradients are reduced before anything can use them."""

    # ---- The optimizer ---------------------------------------------------------------------------

    @property
    def basic_optimizer(self) -> torch.optim.Optimizer | None:
        return self._engine.optimizer.optimizer if self._engine.optimizer else None

    def optimizer_name(self) -> str | None:
        """The config's name for it, or the class's if the script passed another."""
        if self.basic_optimizer is None:
            return None
        configured, own = self._config.optimizer_name, type(self.basic_optimizer).__name__
        return configured if configured and configured.lower() in own.lower() else own

    def get_mom(self) -> list[Any]:
        settings = self._engine.optimizer.param_groups if self._engine.optimizer else []
        return [group.get("betas", group.get("momentum", 0.0)) for group in settings]

    # ---- Settings that take more than reading a key ----------------------------------------------

    def zero_optimization_partition_gradients(self) -> bool:
        return self._policy.shards_gradients

    def zero_optimization_partition_weights(self) -> bool:
        return self._policy.shards_weights

    def zero_cpu_offload(self) -> bool:
        return self._policy.config.optimizer_offload.device == "cpu"

    def zero_use_cpu_optimizer(self) -> bool:
        return self._policy.config.optimizer_offload.enabled

    def zero_nvme_offload_optimizer(self) -> bool:
        return self._policy.config.optimizer_offload.device == "nvme"

    def zero_partial_offload(self) -> float:
        return self._policy.config.optimizer_offload.ratio

    def dynamic_loss_scale(self) -> bool:
        return not self._policy.config.fp16.loss_scale

    def initial_dynamic_scale(self) -> float:
        return 2.0**self._policy.config.fp16.initial_scale_power

    def postscale_gradients(self) -> bool:
        return not self._config.prescale_gradients

    def autotp_size(self) -> int:
        return self._policy.config.tensor_parallel.autotp_size

    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]:
        """The weights' dtype, and the one that gradients are added up in."""
        weights = low_precision(self._policy.config) or torch.float32
        return weights, self._policy.accumulation_dtype(weights)

    @property
    def communication_data_type(self) -> torch.dtype:
        return self._policy.reduction_dtype(self.get_data_types()[0])


class LossScale(NamedTuple):
    """An optimizer's `loss_scaler`, as it is at this moment."""

    cur_scale: float
    loss_scale: float
    dynamic: bool


class OptimizerMembers:
    """DeepSpeed's other members of an engine's optimizer. One is made for each look-up."""

    def __init__(self, optimizer: ShardedOptimizer) -> None:
        self._optimizer = optimizer

    @property
    def cur_scale(self) -> float:
        return self._optimizer.loss_scale

    @property
    def dynamic_loss_scale(self) -> bool:
        return self._optimizer._scaler.is_dynamic

    @property
    def loss_scaler(self) -> LossScale:
        return LossScale(self.cur_scale, self.cur_scale, self.dynamic_loss_scale)

    @property
    def parameter_offload(self) -> generation.ParameterOffload:
        return generation.ParameterOffload(self._optimizer._model)

    def empty_partition_cache(self) -> None:
        generation.empty_partition_cache(self._optimizer._model)

    def quantize_nontrainable_params(self) -> None:
        """`initialize` has done it, and every write since has been quantised as it came."""
        model = self._optimizer._model
        trained = (p for flat in model.flats if flat.trainable for p in flat.parameters)
        if not model.policy.config.zero_optimization.zero_quantized_nontrainable_weights:
            warn("quantize_nontrainable_params needs zero_quantized_nontrainable_weights.")
        elif not all(parameter.requires_grad for parameter in trained):
            warn("Weights that were frozen after initialize are not quantised. Freeze them sooner.")

    def offload_states(
        self,
        include: Iterable[State | str] | None = None,
        device: Any = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """The same as the engine's. OpenRLHF calls this one."""
        optimizer = self._optimizer
        offloaded_states.offload_states(optimizer._model, optimizer, include, device, pin_memory)

    def reload_states(self, non_blocking: bool = False) -> None:
        offloaded_states.reload_states(self._optimizer._model)


def of_engine(engine: Engine, name: str) -> Any:
    if isinstance(engine, PipelineEngine) and name in vars(PipelineMembers):
        return getattr(PipelineMembers(engine), name)
    if name in vars(EngineMembers):
        return getattr(EngineMembers(engine), name)
    if name in vars(DataMembers):
        return getattr(DataMembers(engine), name)
    if name in vars(generation.HybridMembers) and engine._settings.hybrid_engine.enabled:
        return getattr(generation.HybridMembers(), name)
    if name in GETTERS:
        return partial(_read, engine, GETTERS[name])
    if name in NEVER_ON:
        return lambda: False
    general = "Nor has the model. If DeepSpeed's engine has it, it is not built."
    raise _lacks("engine", name, _ENGINE_LACKS, general)


def of_optimizer(optimizer: ShardedOptimizer, name: str) -> Any:
    if name in vars(OptimizerMembers):
        return getattr(OptimizerMembers(optimizer), name)
    raise _lacks("optimizer", name, _OPTIMIZER_LACKS, "If DeepSpeed's has it, it is not built.")


def _read(engine: Engine, path: str) -> Any:
    return attrgetter(path)(EngineMembers(engine)._config)


def _lacks(owner: str, name: str, known: dict[str, str], general: str) -> AttributeError:
    for advice, names in known.items():
        if name in names.split():
            return AttributeError(f"anyzero has not built DeepSpeed's {owner}.{name}. {advice}")
    return AttributeError(f"anyzero's {owner} has no attribute {name!r}. {general}")
