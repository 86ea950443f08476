"""How each part of a model is to be split, by the config and by the model's own `tp_plan`."""

import inspect
import math
import re
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from torch import nn

from anyzero.config.tensor_schema import LayerSpec, Preset, TensorParallel
from anyzero.errors import ConfigError


class Style(Enum):
    """What a plan can ask of a module or a parameter."""

    COLUMN = auto()
    """Each rank computes some of the output's features, and keeps them."""
    ROW = auto()
    """Each rank has some of the input's features, and the ranks' outputs are added up."""
    GATHERED_COLUMN = auto()
    """As `COLUMN`, but every rank then gets the whole output."""
    SCATTERED_ROW = auto()
    """As `ROW`, but every rank is given the whole input."""
    LATENT = auto()
    """Latent attention's whole projection, whose rotary part goes straight to every head."""
    SUMMED = auto()
    """Whole, but used on split activations, so each rank has a part of its gradient."""
    EXPERTS = auto()
    """A module that computes a part of its output from its own split parameters."""
    WHOLE = auto()


COLUMNS = (Style.COLUMN, Style.GATHERED_COLUMN)
CUTTING = (*COLUMNS, Style.ROW, Style.SCATTERED_ROW)


class Rule(NamedTuple):
    """What the plan says of one module or parameter."""

    style: Style
    parts: int | tuple[int, ...] = 1
    """For a fused weight: how many equal parts it has, or their sizes."""
    is_from_config: bool = False


_STYLES = {
    "colwise": Rule(Style.COLUMN),
    "unit_colwise": Rule(Style.COLUMN),
    "packed_colwise": Rule(Style.COLUMN, 2),
    "colwise_gather_output": Rule(Style.GATHERED_COLUMN),
    "colwise_rep": Rule(Style.GATHERED_COLUMN),
    "embedding_colwise": Rule(Style.COLUMN),
    "rowwise": Rule(Style.ROW),
    "unit_rowwise": Rule(Style.ROW),
    "packed_rowwise": Rule(Style.ROW, 2),
    "rowwise_split_input": Rule(Style.SCATTERED_ROW),
    "rowwise_rep": Rule(Style.SCATTERED_ROW),
    "embedding_rowwise": Rule(Style.ROW),
    "mla_kv_a_proj": Rule(Style.LATENT),
    "replicated_with_grad_allreduce": Rule(Style.SUMMED),
    "moe_tp_experts": Rule(Style.EXPERTS),
    "all_reduce": Rule(Style.EXPERTS),
    # Activations between regions are whole here, and parameters are plain tensors everywhere.
    "sequence_parallel": Rule(Style.WHOLE),
    "local_params": Rule(Style.WHOLE),
    "replicate": Rule(Style.WHOLE),
    "replicated": Rule(Style.WHOLE),
}

_MLP = r"(experts\.\d+|experts|shared_experts?|mlp)"
_LLAMA = {
    rf"self_attn\.([qkv]|qkv|q_b|kv_b)_proj|{_MLP}\.(w[13]|(gate|up|gate_up)_proj)": Style.COLUMN,
    rf"self_attn\.o_proj|{_MLP}\.(w2|down_proj)": Style.ROW,
    r"self_attn\.kv_a_proj_with_mqa": Style.LATENT,
}
_BLOOM = {
    r"self_attention\.query_key_value|mlp\.dense_h_to_4h": Style.COLUMN,
    r"self_attention\.dense|mlp\.dense_4h_to_h": Style.ROW,
}
# A preset need not say how its weights are fused, since the rehearsal finds that out.
_PRESETS: dict[Preset, dict[str, Style]] = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "phi3": _LLAMA,
    "mixtral": _LLAMA,
    "deepseek_v2": _LLAMA,
    "bloom": _BLOOM,
    "chatglm": _BLOOM,
}


class _Entry(NamedTuple):
    """A rule, with the names that it is for."""

    pattern: re.Pattern[str]
    rule: Rule
    origin: str | None
    """What the user wrote to ask for it. transformers' own plans may name absent layers."""


class Rules:
    """The plan for one model. The config's entries come first, then the preset, then `tp_plan`."""

    def __init__(self, model: nn.Module, section: TensorParallel) -> None:
        given = section.partition_config
        model_type = str(getattr(getattr(model, "config", None), "model_type", "")).lower()
        self._entries = [
            _Entry(re.compile(pattern), _rule_of(spec), f"The layer spec for {spec.patterns}")
            for spec in given.layer_specs
            if not spec.model_types or model_type in map(str.lower, spec.model_types)
            for pattern in spec.patterns
        ]
        if given.use_default_specs or not given.layer_specs:
            preset = _PRESETS[section.preset_model] if section.preset_model else {}
            for names, style in preset.items():
                pattern, rule = re.compile(rf"(.*\.)?({names})$"), Rule(style, is_from_config=True)
                self._entries.append(_Entry(pattern, rule, f"The preset {section.preset_model}"))
            self._entries += _own_entries(model, "")
        self._matched: set[str | None] = set()

    def of(self, *names: str) -> Rule | None:
        """The first rule that matches any of the names."""
        matches = [entry for entry in self._entries if any(map(entry.pattern.match, names))]
        self._matched.update(entry.origin for entry in matches)
        return matches[0].rule if matches else None

    def unmatched(self) -> list[str]:
        """What the user has asked for that none of the names so far has matched."""
        origins = dict.fromkeys(entry.origin for entry in self._entries)
        return [origin for origin in origins if origin and origin not in self._matched]


def _own_entries(module: nn.Module, prefix: str) -> Iterator[_Entry]:
    """The outermost plans, since a transformers model's includes its parts'."""
    # Looked up statically, because a wrapper such as peft's answers for the model inside it.
    plans = [inspect.getattr_static(module, name, None) for name in ("tp_plan", "_tp_plan")]
    plan = next((plan for plan in plans if plan and isinstance(plan, Mapping)), None)
    if plan is None:
        for name, child in module.named_children():
            yield from _own_entries(child, f"{prefix}{name}.")
        return
    for names, style in plan.items():
        if not isinstance(style, str) or style not in _STYLES:
            raise ConfigError(
                f"The tp_plan of {type(module).__name__} gives {prefix}{names} the unknown style "
                f"{style!r}. Use one of: {', '.join(sorted(_STYLES))}."
            )
        pattern = re.compile(re.escape(prefix + names).replace(r"\*", r"[^.]+") + "$")
        origin = f"The tp_plan's entry {names!r}" if plan is plans[0] else None
        yield _Entry(pattern, _STYLES[style], origin)


def _rule_of(spec: LayerSpec) -> Rule:
    style = {
        "column": Style.GATHERED_COLUMN if spec.gather_output else Style.COLUMN,
        "row": Style.ROW,
        "skip": Style.SUMMED if spec.grad_allreduce else Style.WHOLE,
    }[spec.partition_type]
    if spec.shape is None:
        return Rule(style, is_from_config=True)
    dim = int(spec.partition_type == "row") if spec.partition_dim is None else spec.partition_dim
    if dim >= len(spec.shape):
        raise ConfigError(
            f"The layer spec for {spec.patterns} splits entry {dim} of the shape {spec.shape}, "
            "which has no such entry. Correct its partition_dim."
        )
    entry = spec.shape[dim]
    if isinstance(entry, list):
        return Rule(style, tuple(entry), is_from_config=True)
    before = math.prod(size for size in spec.shape[:dim] if isinstance(size, int) and size > 0)
    return Rule(style, entry if entry > 0 else before, is_from_config=True)
