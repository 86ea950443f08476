"""The `expert_parallel` section."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import model_validator

from anyzero.config.section import (
    AmountHint,
    AnyHint,
    Count,
    HintMark,
    NotBuiltMark,
    RegularExpression,
    Section,
    SwitchHint,
)


def _other_routing(*harmless: object) -> NotBuiltMark:
    feature = "a router other than the model's own (remove the key, and set it in the model)"
    return NotBuiltMark(feature, lambda value: value not in (None, *harmless))


_Routing = Annotated[Any, _other_routing()]


class ExpertParallel(Section):
    """The `expert_parallel` section."""

    enabled: bool = False
    """Divide each layer's experts among ranks. Unless it is given, `autoep_size` switches it on."""
    autoep_size: Count = 1
    """How many ranks share a layer's experts."""
    moe_layer_pattern: RegularExpression | None = None
    """A regular expression for the names of the modules that have experts as a child."""
    expert_pattern: str | None = None
    """The name of that child. By default it is the one in the model's `ep_plan`, or `experts`."""
    shared_experts_pattern: str = "shared_experts"
    """The name of the child that every token goes through, which runs during the exchange."""
    has_shared_experts: bool = True
    """Switch it off to run that child only when the model calls it."""
    use_grouped_mm: bool = True
    """Multiply by all of a rank's experts in one launch, where the device can."""

    top_k: _Routing = None
    score_func: _Routing = None
    score_apply: _Routing = None
    route_norm: _Routing = None
    route_scale: Annotated[Any, _other_routing(1)] = 1.0
    routed_scaling_factor: _Routing = None
    num_expert_groups: _Routing = None
    num_limited_groups: _Routing = None
    load_balance_coeff: _Routing = None
    expert_activation: Annotated[
        Any, NotBuiltMark("an activation other than the model's own (remove the key)")
    ] = None

    comm_backend: Annotated[
        Literal["comm", "deepep"], HintMark("DeepEP", lambda name: name == "deepep")
    ] = "comm"
    expert_tensor_parallel_size: Annotated[
        Count,
        HintMark(
            "a tensor group for experts alone",
            lambda size: size > 1,
            "tensor_parallel.autotp_size splits them too.",
        ),
    ] = 1
    async_split_plan: SwitchHint = None
    combine_impl: AnyHint = None
    comm_max_tokens_per_rank: AmountHint = None
    comm_num_sm: AmountHint = None
    comm_qp_margin: AmountHint = None
    deferred_dw_flush_period: AmountHint = None
    deferred_dw_rows_per_expert: AmountHint = None
    disable_triton_grouped_mm: SwitchHint = None
    expert_w1: AnyHint = None
    expert_w2: AnyHint = None
    expert_w3: AnyHint = None
    gate_up_impl: AnyHint = None
    num_experts_attr: AnyHint = None
    overlap_weight_grad: SwitchHint = None
    preset_model: AnyHint = None
    router_pattern: AnyHint = None
    row_weighting_impl: AnyHint = None
    shared_experts_gate_pattern: AnyHint = None
    skip_recompute_combine: SwitchHint = None
    top_k_attr: AnyHint = None
    validate_folding_routing: SwitchHint = None

    @model_validator(mode="before")
    @classmethod
    def _switch_on_by_size(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and given.get("autoep_size") not in (None, 1, "auto"):
            return {"enabled": True, **given}
        return given

    @property
    def size(self) -> int:
        return self.autoep_size if self.enabled else 1
