"""The config's keys, with DeepSpeed 0.20.3's defaults. A key with no mark is honoured."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
)

from anyzero.config.data_schema import DataEfficiency, LegacyCurriculum
from anyzero.config.elasticity import Elasticity
from anyzero.config.expert_schema import ExpertParallel
from anyzero.config.monitor_schema import Comet, CommsLogging, FileMonitor, FlopsProfiler, Wandb
from anyzero.config.pipeline_schema import Pipeline
from anyzero.config.precision_schema import Bf16, DataTypes, Fp16, TorchAutocast
from anyzero.config.section import (
    Amount,
    AmountHint,
    AnyHint,
    Count,
    DtypeName,
    HintMark,
    Index,
    NotBuiltMark,
    OptionalLocation,
    Section,
    SectionHint,
    SwitchHint,
    has_any_on,
    is_present,
    says_enabled,
)
from anyzero.config.tensor_schema import TensorParallel
from anyzero.config.tuning_schema import Autotuning
from anyzero.config.weight_schema import WeightQuantisation
from anyzero.config.zero_schema import OptimizerOffload, ParameterOffload, Zero


def _missing(feature: str) -> NotBuiltMark:
    return NotBuiltMark(feature, says_enabled)


def _anything_enabled(section: Any) -> bool:
    return isinstance(section, Mapping) and (
        says_enabled(section) or any(map(_anything_enabled, section.values()))
    )


_IN_ANY_CASE = BeforeValidator(lambda word: word.lower() if isinstance(word, str) else word)
_OR_A_SWITCH = BeforeValidator(lambda given: {"enabled": given} if type(given) is bool else given)


def _is_several(count: Any) -> bool:
    return isinstance(count, int) and count > 1


_Keys = dict[str, Any] | None
_BACKGROUND = "Set checkpoint.background to save while training goes on."
_DEEPCOMPILE = HintMark(
    "DeepCompile",
    has_any_on("deepcompile", "passes", "autoep_non_moe"),
    "engine.compile() runs torch.compile on each block.",
)


class ActivationCheckpointing(Section):
    """The `activation_checkpointing` section."""

    recompute_blocks: bool = False
    """Keep only each block's inputs, and run it again in backward. It is anyzero's own."""
    cpu_checkpointing: bool = False
    """Keep the activations that `anyzero.checkpointing` saves in host memory until backward."""
    contiguous_memory_optimization: SwitchHint = None
    number_checkpoints: AmountHint = None
    partition_activations: SwitchHint = None
    profile: Annotated[bool | None, HintMark("timing each checkpoint")] = None
    synchronize_checkpoint_boundary: SwitchHint = None


class CheckpointSettings(Section):
    """The `checkpoint` section."""

    auto_dir: OptionalLocation = None
    """Resume from this folder, and save there: now and then, on a signal, and at the end."""
    save_interval_steps: Count | None = None
    """Save in `auto_dir` every so many steps. By default the interval suits a save's cost."""
    save_interval_seconds: Annotated[Amount, Field(gt=0)] | None = None
    """The same, by time."""
    hours_between_failures: Annotated[Amount, Field(gt=0)] = 4.0
    """How long the job runs until it fails, on average. The default interval grows with it."""
    snapshots: bool = False
    """Also keep recent steps in host memory, with a copy on another host, to restart from."""
    snapshot_interval_steps: Count | None = None
    """Take a snapshot every so many steps. By default they take 1.25% of the time."""
    snapshot_interval_seconds: Annotated[Amount, Field(gt=0)] | None = None
    """The same, by time."""
    use_node_local_storage: bool = False
    """Each host saves to a disk of its own. Loading then needs the same layout."""
    keep_last: Count | None = None
    """After a save, remove this model's checkpoints in that folder but for the newest so many."""
    background: bool = False
    """Copy the state to host memory, and write it while training goes on."""
    tag_validation: Annotated[Literal["warn", "ignore", "fail"], _IN_ANY_CASE] = "warn"
    """If the ranks give a save different tags: take rank 0's and say so, just take it, or raise."""

    checkpoint_serialization: SwitchHint = None
    load_universal: SwitchHint = None
    parallel_write: SectionHint = None
    writer: Annotated[_Keys, HintMark("the FastPersist writer", is_present, _BACKGROUND)] = None

    @field_validator(
        "save_interval_steps",
        "save_interval_seconds",
        "hours_between_failures",
        "snapshots",
        "snapshot_interval_steps",
        "snapshot_interval_seconds",
    )
    @classmethod
    def _takes_effect(cls, value: Any, info: ValidationInfo) -> Any:
        needed = "snapshots" if str(info.field_name).startswith("snapshot_") else "auto_dir"
        if value and not info.data.get(needed, True):  # a bad value has an error of its own
            raise ValueError(f"Input has no effect without checkpoint.{needed}")
        return value


class HybridEngine(Section):
    """The `hybrid_engine` section. At stage 3, `generate` gathers once even without it."""

    enabled: bool = False
    """Make the keys below take effect."""
    pin_parameters: bool = True
    """`false` gathers for every token, unless `generation_gathered_bytes` is given."""
    release_inference_cache: bool = False
    """Give the allocator's unused memory back to the device after each `generate` at stage 3."""
    enable_cuda_graph: Annotated[Any, HintMark("graph capture")] = None
    enable_graph_capture: Annotated[Any, HintMark("graph capture")] = None
    inference_tp_size: Annotated[Any, HintMark("tensor parallelism", _is_several)] = None
    max_out_tokens: AnyHint = None
    tp_gather_partition_size: AnyHint = None


class Named(Section):
    """An optimizer or a scheduler. Its `params` are checked when it is built."""

    type: str | None = None
    """Its name."""
    params: dict[str, Any] = Field(default_factory=dict)
    """Its arguments."""
    legacy_fusion: SwitchHint = None


_NO_BF16, _NO_FP16 = Bf16(), Fp16()


class Config(Section):
    """A whole config, validated."""

    train_batch_size: Count | None = None
    """The samples in one step: micro-batch size x accumulation steps x ranks."""
    train_micro_batch_size_per_gpu: Count | None = None
    """The samples in one forward pass on one rank."""
    gradient_accumulation_steps: Count | None = None
    """The micro-batches in one step."""
    managed_gradient_accumulation: bool = True
    """Switch it off to have every `step` update the weights, after any number of `backward`."""
    gradient_allreduce_op: Annotated[Literal["mean", "sum"], _IN_ANY_CASE] = "mean"
    """Whether the ranks' gradients are averaged or added up."""
    gradient_clipping: Amount = 1.0
    """The largest norm of the whole gradient. 0 turns clipping off."""
    optimizer: Named = Named()
    zero_optimization: Zero = Zero()
    weight_quantization: WeightQuantisation = WeightQuantisation()
    bf16: Bf16 = Field(default=Bf16(), validation_alias=AliasChoices("bf16", "bfloat16"))
    communication_data_type: DtypeName | None = None
    """What gradients are sent in. By default, the weights' dtype."""
    sparse_gradients: bool = False
    """Send only the used rows of every embedding's gradient, as `sparse=True` does for one."""
    data_types: DataTypes = DataTypes()
    dataloader_drop_last: bool = False
    """Whether the loader that `training_data=` makes drops a short last batch."""
    fp16: Fp16 = Fp16()
    torch_autocast: TorchAutocast = TorchAutocast()
    scheduler: Named = Named()
    activation_checkpointing: ActivationCheckpointing = ActivationCheckpointing()
    checkpoint: CheckpointSettings = CheckpointSettings()
    hybrid_engine: HybridEngine = HybridEngine()
    broadcast_buffers: bool = False
    """Give every rank rank 0's buffers, such as a batch norm's statistics, after each step."""
    ranks_may_diverge: bool = True
    """Switch it off if every rank always runs the same modules, to save agreeing on each one."""

    data_efficiency: Annotated[DataEfficiency, _OR_A_SWITCH] = DataEfficiency()
    curriculum_learning: Annotated[LegacyCurriculum, _OR_A_SWITCH] = LegacyCurriculum()
    elasticity: Annotated[Elasticity, _OR_A_SWITCH] = Elasticity()

    tensor_parallel: TensorParallel = TensorParallel()
    sequence_parallel_size: Index = 1
    """How many ranks share each sequence."""
    expert_parallel: Annotated[ExpertParallel, _OR_A_SWITCH] = ExpertParallel()
    pipeline: Pipeline = Pipeline()

    steps_per_print: Amount | None = None
    """Log a line of progress after every so many steps."""
    wall_clock_breakdown: bool = False
    """Time forward, backward, the step and the waits for collectives."""
    tensorboard: FileMonitor = FileMonitor()
    csv_monitor: FileMonitor = FileMonitor()
    wandb: Wandb = Wandb()
    comet: Annotated[Comet, _OR_A_SWITCH] = Comet()
    flops_profiler: FlopsProfiler = FlopsProfiler()
    comms_logger: CommsLogging = CommsLogging()
    autotuning: Autotuning = Autotuning()

    deterministic_mode: Annotated[
        bool,
        NotBuiltMark("deterministic kernels (call torch.use_deterministic_algorithms instead)"),
    ] = False
    amp: Annotated[Any, _missing("apex amp")] = None
    progressive_layer_drop: Annotated[Any, _missing("progressive layer drop")] = None
    quantization: Annotated[Any, NotBuiltMark("quantised matrix products", _anything_enabled)] = (
        None
    )
    quantize_training: Annotated[Any, _missing("quantised training")] = None
    compression_training: Annotated[Any, NotBuiltMark("compression", _anything_enabled)] = None
    sparse_attention: Annotated[Any, NotBuiltMark("sparse attention")] = None

    aio: Annotated[_Keys, HintMark("GPUDirect Storage", has_any_on("use_gds"))] = None
    allgather_size: AmountHint = None
    compile: Annotated[_Keys, _DEEPCOMPILE] = None
    data_parallel_size: AmountHint = None
    datastates: Annotated[Any, HintMark("DataStates", instead=_BACKGROUND)] = None
    datastates_ckpt: Annotated[Any, HintMark("DataStates", is_present, _BACKGROUND)] = None
    disable_allgather: SwitchHint = None
    disable_python_gc: Annotated[bool | None, HintMark("managing garbage collection")] = None
    dump_state: Annotated[bool | None, HintMark("printing the engine's state")] = None
    eigenvalue: Annotated[_Keys, HintMark("measuring eigenvalues")] = None
    gradient_predivide_factor: AmountHint = None
    graph_harvesting: Annotated[bool | None, HintMark("graph harvesting")] = None
    log_level: AnyHint = None
    memory_breakdown: Annotated[bool | None, HintMark("logging each phase's memory")] = None
    nebula: Annotated[Any, HintMark("Nebula", instead=_BACKGROUND)] = None
    prescale_gradients: SwitchHint = None
    seq_parallel_communication_data_type: AnyHint = None
    timers: SectionHint = None
    use_data_before_expert_parallelism: SwitchHint = None
    vocabulary_size: AmountHint = None
    zero_allow_untested_optimizer: SwitchHint = None
    zero_force_ds_cpu_optimizer: SwitchHint = None

    @property
    def parallel_sizes(self) -> dict[str, int]:
        """The size of each axis of the mesh along which the config splits the model."""
        sizes = {
            "pp": self.pipeline.size,
            "sp": self.sequence_parallel_size,
            "tp": self.tensor_parallel.size,
            "ep": self.expert_parallel.size,
        }
        return {axis: size for axis, size in sizes.items() if size > 1}

    @property
    def has_resumable_loader(self) -> bool:
        """Whether `training_data=` gives a loader whose position is part of a checkpoint."""
        return bool(self.checkpoint.auto_dir) or self.data_efficiency.is_sampling

    @property
    def has_narrow_masters(self) -> bool:
        """Whether the weights in bf16 or fp16 are the only ones, with no fp32 copy."""
        return any(key.endswith("_and_grads") for key in self.narrow_keys)

    @property
    def grad_accum_dtype(self) -> str:
        """As it takes effect. The keys for narrow master weights cover gradients too."""
        if self.has_narrow_masters and "grad_accum_dtype" not in self.data_types.model_fields_set:
            return "bf16" if self.bf16.enabled else "fp16"
        return self.data_types.grad_accum_dtype

    @property
    def optimizer_state_dtype(self) -> str:
        """As it takes effect, with `bf16.bf16_optimizer_states` in it."""
        is_bf16 = self.bf16.enabled and self.bf16.bf16_optimizer_states
        return "bf16" if is_bf16 else self.data_types.optimizer_state_dtype

    @property
    def narrow_keys(self) -> list[str]:
        """The keys that are in effect and ask for master weights or state below fp32."""
        bf16 = self.bf16 if self.bf16.enabled else _NO_BF16
        fp16 = self.fp16 if self.fp16.enabled else _NO_FP16
        is_on = {
            "bf16.bf16_master_weights_and_grads": bf16.bf16_master_weights_and_grads,
            "bf16.bf16_optimizer_states": bf16.bf16_optimizer_states,
            "fp16.fp16_master_weights_and_grads": fp16.fp16_master_weights_and_grads,
            "data_types.optimizer_state_dtype": self.data_types.optimizer_state_dtype != "fp32",
        }
        return [key for key, on in is_on.items() if on]

    @property
    def optimizer_offload(self) -> OptimizerOffload:
        """The section as it takes effect: with the old keys in it, and off at stage 0."""
        zero = self.zero_optimization
        return zero.offload_optimizer.in_effect(
            zero.stage, zero.cpu_offload, zero.cpu_offload_use_pin_memory
        )

    @property
    def parameter_offload(self) -> ParameterOffload:
        """The section as it takes effect: with the old keys in it, and off below stage 3."""
        zero = self.zero_optimization
        return zero.offload_param.in_effect(
            zero.stage, zero.cpu_offload_param, zero.cpu_offload_use_pin_memory
        )
