"""The config's keys, with DeepSpeed 0.20.3's defaults. A key with no mark is honoured."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from anyzero.config.activation_schema import ActivationCheckpointing
from anyzero.config.checkpoint_schema import Checkpoint
from anyzero.config.precision_schema import Bf16, DataTypes, Fp16, TorchAutocast
from anyzero.config.section import (
    Amount,
    AmountHint,
    AnyHint,
    Count,
    DtypeName,
    NotBuilt,
    Section,
    SectionHint,
    SwitchHint,
)
from anyzero.config.zero_schema import Zero


def _missing(feature: str) -> NotBuilt:
    """For a section that is off unless it says `"enabled": true`."""
    return NotBuilt(feature, lambda section: bool(section.get("enabled")))


def _splits_tensors(section: dict[str, Any]) -> bool:
    return section.get("autotp_size") not in (None, 0, 1, "auto")


def _anything_enabled(section: Any) -> bool:
    return isinstance(section, dict) and (
        section.get("enabled") is True or any(map(_anything_enabled, section.values()))
    )


_Free = dict[str, Any] | None


class Named(Section):
    """An optimizer or a scheduler. Its `params` are checked when it is built."""

    type: str | None = None
    params: dict[str, Any] = Field(default_factory=dict)
    legacy_fusion: SwitchHint = None


class Config(Section):
    train_batch_size: Count | None = None
    train_micro_batch_size_per_gpu: Count | None = None
    gradient_accumulation_steps: Count | None = None
    gradient_clipping: Amount = 1.0
    """The largest norm of the whole gradient. 0 turns clipping off."""
    optimizer: Named = Named()
    zero_optimization: Zero = Zero()
    bf16: Bf16 = Field(Bf16(), validation_alias=AliasChoices("bf16", "bfloat16"))
    communication_data_type: DtypeName | None = None
    data_types: DataTypes = DataTypes()
    dataloader_drop_last: bool = False
    fp16: Fp16 = Fp16()
    torch_autocast: TorchAutocast = TorchAutocast()
    scheduler: Named = Named()
    activation_checkpointing: ActivationCheckpointing = ActivationCheckpointing()
    checkpoint: Checkpoint = Checkpoint()
    broadcast_buffers: bool = False
    """Give every rank rank 0's buffers, such as a batch norm's statistics, after each step."""
    ranks_may_diverge: bool = True
    """Switch it off if every rank always runs the same modules, to save agreeing on each one."""

    gradient_allreduce_op: Annotated[
        Literal["mean", "sum"], NotBuilt("summing gradients over ranks", lambda op: op == "sum")
    ] = "mean"
    managed_gradient_accumulation: Annotated[
        bool, NotBuilt("accumulation that the caller manages", lambda managed: not managed)
    ] = True
    sequence_parallel_size: Annotated[int, NotBuilt("sequence parallelism", lambda n: n > 1)] = 1
    tensor_parallel: Annotated[_Free, NotBuilt("tensor parallelism", _splits_tensors)] = None
    expert_parallel: Annotated[_Free, _missing("expert parallelism")] = None
    amp: Annotated[_Free, _missing("apex amp")] = None
    curriculum_learning: Annotated[_Free, _missing("curriculum learning")] = None
    data_efficiency: Annotated[_Free, _missing("data efficiency")] = None
    elasticity: Annotated[_Free, _missing("elastic batch sizes")] = None
    progressive_layer_drop: Annotated[_Free, _missing("progressive layer drop")] = None
    quantize_training: Annotated[_Free, _missing("quantised training")] = None
    compression_training: Annotated[_Free, NotBuilt("compression", _anything_enabled)] = None
    sparse_attention: Annotated[_Free, NotBuilt("sparse attention")] = None
    weight_quantization: Annotated[_Free, NotBuilt("weight quantisation")] = None

    aio: SectionHint = None
    autotuning: SectionHint = None
    comet: SectionHint = None
    comms_logger: SectionHint = None
    compile: SectionHint = None
    csv_monitor: SectionHint = None
    data_parallel_size: AmountHint = None
    datastates: SectionHint = None
    disable_allgather: SwitchHint = None
    disable_python_gc: SwitchHint = None
    dump_state: SwitchHint = None
    eigenvalue: SectionHint = None
    flops_profiler: SectionHint = None
    gradient_predivide_factor: AmountHint = None
    graph_harvesting: SwitchHint = None
    hybrid_engine: SectionHint = None
    log_level: AnyHint = None
    memory_breakdown: SwitchHint = None
    nebula: SectionHint = None
    pipeline: SectionHint = None
    prescale_gradients: SwitchHint = None
    seq_parallel_communication_data_type: AnyHint = None
    sparse_gradients: SwitchHint = None
    steps_per_print: AmountHint = None
    tensorboard: SectionHint = None
    timers: SectionHint = None
    use_data_before_expert_parallelism: SwitchHint = None
    vocabulary_size: AmountHint = None
    wall_clock_breakdown: SwitchHint = None
    wandb: SectionHint = None
    zero_allow_untested_optimizer: SwitchHint = None
    zero_force_ds_cpu_optimizer: SwitchHint = None
