"""The `zero_optimization` section, and the two offload sections inside it."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AliasChoices, Field, model_validator

from anyzero.config.section import (
    Amount,
    AmountHint,
    Count,
    HintMark,
    Index,
    NotBuiltMark,
    OptionalLocation,
    Section,
    SectionHint,
    Stage,
    SwitchHint,
    is_present,
)
from anyzero.config.weight_schema import BlockSize, WeightElement

_OffloadT = TypeVar("_OffloadT", bound="Offload")

_RUNS_ON = "From stage 2, an offloaded update runs on into the next forward."


class Offload(Section):
    """The keys that `offload_optimizer` and `offload_param` have in common."""

    lowest_stage: ClassVar[int]

    device: Literal["none", "cpu", "nvme"] = "none"
    """Where it waits between uses: on the device, in host memory or in files."""
    nvme_path: OptionalLocation = None
    """The folder for those files."""
    pin_memory: bool = True
    """Lock the host memory, so that copies can overlap with compute."""
    buffer_count: AmountHint = None
    buffer_size: AmountHint = None

    @property
    def enabled(self) -> bool:
        return self.device != "none"

    def in_effect(self: _OffloadT, stage: int, old_switch: bool, old_pin: bool | None) -> _OffloadT:
        if stage < self.lowest_stage:
            return type(self)()
        old: dict[str, Any] = {"device": "cpu"} if old_switch else {}
        if old_pin is not None:
            old["pin_memory"] = old_pin
        return self.model_copy(update={k: old[k] for k in old.keys() - self.model_fields_set})


class OptimizerOffload(Offload):
    """The `offload_optimizer` section."""

    lowest_stage = 1

    ratio: Annotated[Amount, Field(le=1)] = 1.0
    """The share of the optimizer's state that is offloaded."""
    cpuadam_cores_perc: AmountHint = None
    fast_init: SwitchHint = None
    pipeline_read: SwitchHint = None
    pipeline_write: SwitchHint = None
    super_offload: Annotated[bool | None, HintMark("SuperOffload", instead=_RUNS_ON)] = None


class ParameterOffload(Offload):
    """The `offload_param` section."""

    lowest_stage = 3

    max_in_cpu: AmountHint = None


class Loco(Section):
    """The `zeropp_loco_param` section."""

    err_beta: Annotated[Amount, Field(lt=1)] = 0.8
    """The weight of the past in the running mean of rounding errors that is fed back."""
    reset_T: Annotated[Count, Field(lt=1 << 31)] = 1024
    """That mean starts again from zero after this many steps."""


def _also_stage3(name: str, default: Any = None) -> Any:
    return Field(default, validation_alias=AliasChoices(f"stage3_{name}", name))


class Zero(Section):
    """The `zero_optimization` section."""

    stage: Stage = 0
    """1 shards the optimizer's state, 2 the gradients too, and 3 the weights as well."""
    param_persistence_threshold: Amount = _also_stage3("param_persistence_threshold", 1e5)
    """At stage 3, parameters with fewer elements stay whole between uses."""
    model_persistence_threshold: Amount = _also_stage3("model_persistence_threshold", float("inf"))
    """The most elements that stay whole in that way. By default, there is no limit."""
    max_live_parameters: Amount = _also_stage3("max_live_parameters", 1e9)
    """Nothing is prefetched that would take the gathered elements above this."""
    prefetch_bucket_size: Amount | None = _also_stage3("prefetch_bucket_size")
    """Elements gathered ahead: one unit to a quarter of the model. The backend has the default."""
    keep_gathered_bytes: Amount = 0
    """At stage 3, this much of the weights stays gathered until the step. It is anyzero's own.
    In a pipeline it has no limit by default, and from stage 2 it also limits whole gradients."""
    generation_gathered_bytes: Amount | None = None
    """At stage 3, the most that `generate` has gathered at once. By default, what memory allows."""
    reduce_bucket_size: Amount = 5e8
    """The most elements in a bucket of resident gradients. Unless it is given, the backend's."""
    overlap_comm: bool | None = None
    """`false` makes the step wait for an offloaded update, which otherwise runs on after it."""
    overlap_param_gather: bool = False
    """At stages 1 and 2, the new weights arrive during the next forward. It is anyzero's own."""
    gather_16bit_weights_on_model_save: bool = Field(
        default=False,
        validation_alias=AliasChoices(
            "stage3_gather_16bit_weights_on_model_save",
            "gather_16bit_weights_on_model_save",
            "stage3_gather_fp16_weights_on_model_save",
        ),
    )
    """Tells clients that they may save a stage-3 model's whole weights."""
    zero_hpz_partition_size: Index = 1
    """At stage 3, each group of this many ranks has a copy of the weights to gather. 1 is off."""
    mics_shard_size: int = -1
    """The same, and it wins if both are given. Here 1 is a group of one, and less is off."""
    zero_quantized_weights: bool = False
    """At stage 3, weights are gathered in 8 bits, and the model computes with them so rounded."""
    allow_rounded_parameters: bool = False
    """It does so at stages 1 and 2 too, where `state_dict` is then rounded. It is anyzero's own."""
    zero_quantized_gradients: bool = False
    """Gradients travel in 4 bits, and are summed in fp32."""
    zeropp_loco_param: Loco | None = None
    """If it is given, even as `{}`, those gradients' rounding errors are fed back into the next."""
    zero_quantized_nontrainable_weights: bool = False
    """Frozen matrices that reach the persistence threshold are kept in fewer bits, at any stage."""
    nontrainable_weights_format: WeightElement = "int8"
    """Their codes. It is anyzero's own."""
    nontrainable_weights_block_size: BlockSize | None = None
    """How many share a scale: by default 128, or 64 below 8 bits. It is anyzero's own."""

    offload_optimizer: OptimizerOffload = OptimizerOffload()
    offload_param: ParameterOffload = ParameterOffload()
    cpu_offload: bool = False
    """The old way to set `offload_optimizer.device` to `cpu`."""
    cpu_offload_param: bool = Field(
        default=False, validation_alias=AliasChoices("cpu_offload_param", "cpu_offload_params")
    )
    """The old way to set `offload_param.device` to `cpu`."""
    cpu_offload_use_pin_memory: bool | None = None
    """The old way to set `pin_memory` in both offload sections."""

    zenflow: Annotated[Any, NotBuiltMark("ZenFlow", is_present)] = None

    max_reuse_distance: AmountHint = _also_stage3("max_reuse_distance")
    module_granularity_threshold: AmountHint = _also_stage3("module_granularity_threshold")
    use_all_reduce_for_fetch_params: SwitchHint = _also_stage3("use_all_reduce_for_fetch_params")
    allgather_sequential: SwitchHint = _also_stage3("allgather_sequential")
    allgather_bucket_size: AmountHint = None
    allgather_partitions: SwitchHint = None
    compute_grad_norm: SwitchHint = None
    contiguous_gradients: SwitchHint = None
    elastic_checkpoint: SwitchHint = None
    enable_sanity_checks: Annotated[bool | None, HintMark("comparing ranks' inputs")] = None
    ignore_unused_parameters: SwitchHint = None
    leaf_module: SectionHint = None
    legacy_stage1: SwitchHint = None
    load_from_fp32_weights: SwitchHint = None
    log_trace_cache_warnings: SwitchHint = None
    memory_efficient_linear: SwitchHint = None
    mics_hierarchical_params_gather: SwitchHint = None
    override_module_apply: SwitchHint = None
    parameter_alignment: SwitchHint = None
    pipeline_loading_checkpoint: SwitchHint = None
    reduce_scatter: SwitchHint = None
    reflow: Annotated[dict[str, Any] | None, HintMark("Reflow", is_present, _RUNS_ON)] = None
    retain_gpu_grad_partition_until_step: SwitchHint = None
    round_robin_gradients: SwitchHint = None
    save_muon_momentum_buffer_in_memory: SwitchHint = None
    sub_group_size: AmountHint = None
    use_multi_rank_bucket_allreduce: SwitchHint = None

    @property
    def rounds_weights(self) -> bool:
        """Whether `zero_quantized_weights` acts."""
        lowest_stage = 1 if self.allow_rounded_parameters else 3
        return self.zero_quantized_weights and self.stage >= lowest_stage

    @property
    def group_size(self) -> int | None:
        if self.stage == 3 and self.mics_shard_size > 0:
            return self.mics_shard_size
        is_on = self.stage == 3 and self.zero_hpz_partition_size > 1
        return self.zero_hpz_partition_size if is_on else None

    @model_validator(mode="before")
    @classmethod
    def _expand_switch(cls, given: Any) -> Any:
        # The oldest configs say `"zero_optimization": true` for stage 1.
        return {"stage": int(given)} if isinstance(given, bool) else given
