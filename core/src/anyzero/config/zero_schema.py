"""The `zero_optimization` section."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, model_validator

from anyzero.config.section import (
    Amount,
    AmountHint,
    AnyHint,
    Hint,
    NotBuilt,
    Section,
    SectionHint,
    Stage,
    SwitchHint,
)

_OFFLOAD = NotBuilt("offload", lambda value: value not in ("none", False), changes_result=False)
_Quantisation = Annotated[bool, NotBuilt("ZeRO++ quantisation")]


def _also_stage3(name: str, default: Any = None) -> Any:
    return Field(default, validation_alias=AliasChoices(f"stage3_{name}", name))


class Offload(Section):
    device: Annotated[Literal["none", "cpu", "nvme"], _OFFLOAD] = "none"
    nvme_path: AnyHint = None
    pin_memory: SwitchHint = None
    ratio: Annotated[float | None, Field(ge=0, le=1), Hint()] = None
    buffer_count: AmountHint = None
    buffer_size: AmountHint = None
    max_in_cpu: AmountHint = None
    pipeline_read: SwitchHint = None
    pipeline_write: SwitchHint = None
    fast_init: SwitchHint = None
    super_offload: SwitchHint = None
    cpuadam_cores_perc: AmountHint = None


class Zero(Section):
    stage: Stage = 0
    param_persistence_threshold: Amount = _also_stage3("param_persistence_threshold", 1e5)
    """At stage 3, parameters with fewer elements stay whole between uses."""
    model_persistence_threshold: Amount = _also_stage3("model_persistence_threshold", float("inf"))
    """The most elements that stay whole in that way."""
    max_live_parameters: Amount = _also_stage3("max_live_parameters", 1e9)
    """Nothing is prefetched that would take the gathered elements above this."""
    reduce_bucket_size: Amount = 5e8
    """The most elements in one bucket of gradients whose weights stay whole."""
    gather_16bit_weights_on_model_save: bool = Field(
        False,
        validation_alias=AliasChoices(
            "stage3_gather_16bit_weights_on_model_save",
            "gather_16bit_weights_on_model_save",
            "stage3_gather_fp16_weights_on_model_save",
        ),
    )
    """Tells clients that they may save a stage-3 model's whole weights."""

    offload_optimizer: Offload = Offload()
    offload_param: Offload = Offload()
    cpu_offload: Annotated[bool, _OFFLOAD] = False
    cpu_offload_param: Annotated[bool, _OFFLOAD] = False
    cpu_offload_params: Annotated[bool, _OFFLOAD] = False
    zenflow: Annotated[Any, NotBuilt("ZenFlow", lambda value: True)] = None
    zero_quantized_weights: _Quantisation = False
    zero_quantized_nontrainable_weights: _Quantisation = False
    zero_quantized_gradients: _Quantisation = False

    prefetch_bucket_size: AmountHint = _also_stage3("prefetch_bucket_size")
    max_reuse_distance: AmountHint = _also_stage3("max_reuse_distance")
    module_granularity_threshold: AmountHint = _also_stage3("module_granularity_threshold")
    use_all_reduce_for_fetch_params: SwitchHint = _also_stage3("use_all_reduce_for_fetch_params")
    allgather_sequential: SwitchHint = _also_stage3("allgather_sequential")
    allgather_bucket_size: AmountHint = None
    allgather_partitions: SwitchHint = None
    compute_grad_norm: SwitchHint = None
    contiguous_gradients: SwitchHint = None
    cpu_offload_use_pin_memory: SwitchHint = None
    elastic_checkpoint: SwitchHint = None
    enable_sanity_checks: SwitchHint = None
    ignore_unused_parameters: SwitchHint = None
    leaf_module: SectionHint = None
    legacy_stage1: SwitchHint = None
    load_from_fp32_weights: SwitchHint = None
    log_trace_cache_warnings: SwitchHint = None
    memory_efficient_linear: SwitchHint = None
    mics_hierarchical_params_gather: SwitchHint = None
    mics_shard_size: AnyHint = None
    overlap_comm: SwitchHint = None
    override_module_apply: SwitchHint = None
    parameter_alignment: SwitchHint = None
    pipeline_loading_checkpoint: SwitchHint = None
    reduce_scatter: SwitchHint = None
    reflow: SectionHint = None
    retain_gpu_grad_partition_until_step: SwitchHint = None
    round_robin_gradients: SwitchHint = None
    save_muon_momentum_buffer_in_memory: SwitchHint = None
    sub_group_size: AmountHint = None
    use_multi_rank_bucket_allreduce: SwitchHint = None
    zero_hpz_partition_size: AmountHint = None

    @model_validator(mode="before")
    @classmethod
    def _expand_switch(cls, given: Any) -> Any:
        # The oldest configs say `"zero_optimization": true` for stage 1.
        return {"stage": int(given)} if isinstance(given, bool) else given
