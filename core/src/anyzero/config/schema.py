"""The config's keys, with DeepSpeed 0.20.3's defaults. A key with no mark is honoured."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from anyzero.config.activation_schema import ActivationCheckpointing
from anyzero.config.checkpoint_schema import Checkpoint
from anyzero.config.monitor_schema import CommsLogger, FileMonitor, FlopsProfiler, Wandb
from anyzero.config.offload_schema import OptimizerOffload, ParameterOffload
from anyzero.config.precision_schema import Bf16, DataTypes, Fp16, TorchAutocast
from anyzero.config.section import (
    Amount,
    AmountHint,
    AnyHint,
    Count,
    DtypeName,
    Hint,
    NotBuilt,
    Section,
    SectionHint,
    SwitchHint,
    says_enabled,
    switched_on,
)
from anyzero.config.zero_schema import Zero


def _missing(feature: str) -> NotBuilt:
    return NotBuilt(feature, says_enabled)


def _splits_tensors(section: Any) -> bool:
    size = section.get("autotp_size") if isinstance(section, Mapping) else None
    return switched_on(size) and size != 1


def _anything_enabled(section: Any) -> bool:
    return isinstance(section, Mapping) and (
        says_enabled(section) or any(map(_anything_enabled, section.values()))
    )


class Named(Section):
    """An optimizer or a scheduler. Its `params` are checked when it is built."""

    type: str | None = None
    """Its name."""
    params: dict[str, Any] = Field(default_factory=dict)
    """Its arguments."""
    legacy_fusion: SwitchHint = None


class Config(Section):
    train_batch_size: Count | None = None
    """The samples in one step: micro-batch size x accumulation steps x ranks."""
    train_micro_batch_size_per_gpu: Count | None = None
    """The samples in one forward pass on one rank."""
    gradient_accumulation_steps: Count | None = None
    """The micro-batches in one step."""
    gradient_clipping: Amount = 1.0
    """The largest norm of the whole gradient. 0 turns clipping off."""
    optimizer: Named = Named()
    zero_optimization: Zero = Zero()
    bf16: Bf16 = Field(default=Bf16(), validation_alias=AliasChoices("bf16", "bfloat16"))
    communication_data_type: DtypeName | None = None
    """What gradients are sent in. By default, the weights' dtype."""
    data_types: DataTypes = DataTypes()
    dataloader_drop_last: bool = False
    """Whether the loader that `training_data=` makes drops a short last batch."""
    fp16: Fp16 = Fp16()
    torch_autocast: TorchAutocast = TorchAutocast()
    scheduler: Named = Named()
    activation_checkpointing: ActivationCheckpointing = ActivationCheckpointing()
    checkpoint: Checkpoint = Checkpoint()
    broadcast_buffers: bool = False
    """Give every rank rank 0's buffers, such as a batch norm's statistics, after each step."""
    ranks_may_diverge: bool = True
    """Switch it off if every rank always runs the same modules, to save agreeing on each one."""

    steps_per_print: Amount | None = None
    """Log a line of progress after every so many steps."""
    wall_clock_breakdown: bool = False
    """Time forward, backward, the step and the waits for collectives."""
    tensorboard: FileMonitor = FileMonitor()
    csv_monitor: FileMonitor = FileMonitor()
    wandb: Wandb = Wandb()
    flops_profiler: FlopsProfiler = FlopsProfiler()
    comms_logger: CommsLogger = CommsLogger()

    deterministic_mode: Annotated[
        bool, NotBuilt("deterministic kernels (call torch.use_deterministic_algorithms instead)")
    ] = False
    gradient_allreduce_op: Annotated[
        Literal["mean", "sum"], NotBuilt("summing gradients over ranks", lambda op: op == "sum")
    ] = "mean"
    managed_gradient_accumulation: Annotated[
        bool, NotBuilt("accumulation that the caller manages", lambda managed: not managed)
    ] = True
    sequence_parallel_size: Annotated[int, NotBuilt("sequence parallelism", lambda n: n > 1)] = 1
    tensor_parallel: Annotated[Any, NotBuilt("tensor parallelism", _splits_tensors)] = None
    expert_parallel: Annotated[Any, _missing("expert parallelism")] = None
    amp: Annotated[Any, _missing("apex amp")] = None
    curriculum_learning: Annotated[Any, _missing("curriculum learning")] = None
    data_efficiency: Annotated[Any, _missing("data efficiency")] = None
    elasticity: Annotated[Any, _missing("elastic batch sizes")] = None
    progressive_layer_drop: Annotated[Any, _missing("progressive layer drop")] = None
    quantization: Annotated[Any, NotBuilt("quantised matrix products", _anything_enabled)] = None
    quantize_training: Annotated[Any, _missing("quantised training")] = None
    compression_training: Annotated[Any, NotBuilt("compression", _anything_enabled)] = None
    sparse_attention: Annotated[Any, NotBuilt("sparse attention")] = None
    weight_quantization: Annotated[Any, NotBuilt("weight quantisation")] = None

    aio: SectionHint = None
    allgather_size: AmountHint = None
    autotuning: SectionHint = None
    comet: Annotated[Any, Hint("the Comet monitor")] = None
    compile: SectionHint = None
    data_parallel_size: AmountHint = None
    datastates: Annotated[Any, Hint("the DataStates checkpoint engine")] = None
    disable_allgather: SwitchHint = None
    disable_python_gc: SwitchHint = None
    dump_state: SwitchHint = None
    eigenvalue: SectionHint = None
    gradient_predivide_factor: AmountHint = None
    graph_harvesting: SwitchHint = None
    hybrid_engine: SectionHint = None
    log_level: AnyHint = None
    memory_breakdown: SwitchHint = None
    nebula: Annotated[Any, Hint("the Nebula checkpoint service")] = None
    pipeline: SectionHint = None
    prescale_gradients: SwitchHint = None
    seq_parallel_communication_data_type: AnyHint = None
    sparse_gradients: SwitchHint = None
    timers: SectionHint = None
    use_data_before_expert_parallelism: SwitchHint = None
    vocabulary_size: AmountHint = None
    zero_allow_untested_optimizer: SwitchHint = None
    zero_force_ds_cpu_optimizer: SwitchHint = None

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
