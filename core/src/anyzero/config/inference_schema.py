"""The keys of `init_inference`, with DeepSpeed 0.20.3's defaults. One with no mark is honoured."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, model_validator

from anyzero._text import brief
from anyzero.config.keys import mark_of, sections, spellings
from anyzero.config.reader import is_comment
from anyzero.config.section import (
    DTYPE_SPELLINGS,
    AnyHint,
    Count,
    HintMark,
    NotBuiltMark,
    OptionalLocation,
    Section,
    check_path,
    is_auto,
)
from anyzero.config.weight_schema import QuantisedWeights
from anyzero.config.zero_schema import Zero
from anyzero.errors import ConfigError, warn

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8}


def _dtype(value: object) -> torch.dtype | None:
    name = str(value).lower().removeprefix("torch.")
    name = "bf16" if name == "bfloat" else DTYPE_SPELLINGS.get(name, name)
    if name not in (*_DTYPES, "none"):
        raise ValueError("Input should be fp16, bf16, fp32 or int8, or None for the model's own")
    return _DTYPES.get(name)


def _checkpoint(value: object) -> object:
    if not isinstance(value, str | Path | Mapping):
        raise ValueError("Input should be a path, or a dict that lists files")
    if isinstance(value, str):
        check_path(value)
    return value


def _also(name: str, alias: str, default: Any = None) -> Any:
    return Field(default, validation_alias=AliasChoices(name, alias))


_FileCount = Annotated[Count, NotBuiltMark("joining the files of a split model", lambda n: n > 1)]
_SplitCopy = Annotated[OptionalLocation, NotBuiltMark("a saved copy of a split model")]
_Switch = Annotated[bool, HintMark()]
_Number = Annotated[int, HintMark()]


class TensorParallel(Section):
    """The `tensor_parallel` section."""

    enabled: _Switch = True
    tp_size: Count = 1
    tp_grain_size: int = 64
    mpu: Any = None
    tp_group: Any = None


class Experts(Section):
    """The `moe` section. Experts that are ordinary modules need none of it."""

    enabled: _Switch = True
    ep_size: Count = 1
    moe_experts: AnyHint = _also("moe_experts", "num_experts", [1])
    type: AnyHint = "standard"
    ep_mp_group: AnyHint = None
    ep_group: AnyHint = _also("ep_group", "expert_group")

    @model_validator(mode="before")
    @classmethod
    def _expand_switch(cls, given: Any) -> Any:
        return {"enabled": given} if isinstance(given, bool) else given


class QuantisedPart(Section):
    """The `quant.qkv` section, and what `quant.activation` has in common with it."""

    enabled: bool = True


class QuantisedActivations(QuantisedPart):
    """The `quant.activation` section."""

    num_bits: Count = 8
    q_type: Literal["symmetric", "asymmetric"] = "symmetric"
    q_groups: Count = 1


class Quantisation(Section):
    """The `quant` section. DeepSpeed's default says that it is enabled, and quantises nothing."""

    enabled: bool = True
    activation: QuantisedActivations = QuantisedActivations()
    weight: QuantisedWeights = QuantisedWeights()
    qkv: QuantisedPart = QuantisedPart()


class CheckpointPlaces(Section):
    """The `checkpoint_config` section, which has other names for three top-level keys."""

    checkpoint_dir: OptionalLocation = None
    save_mp_checkpoint_path: _SplitCopy = None
    base_dir: OptionalLocation = None


class InferenceConfig(Section):
    """The settings of `init_inference`. docs/inference.md explains each."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    dtype: Annotated[torch.dtype | None, BeforeValidator(_dtype)] = torch.float16
    checkpoint: Annotated[str | Path | dict[str, Any] | None, BeforeValidator(_checkpoint)] = None
    base_dir: str | Path = ""
    checkpoint_config: CheckpointPlaces = _also(
        "checkpoint_config", "ckpt_config", CheckpointPlaces()
    )
    replace_with_kernel_inject: bool = _also("replace_with_kernel_inject", "kernel_inject", False)
    enable_cuda_graph: bool = False
    zero: Zero = Zero()
    keep_module_on_host: bool = False
    config: Any = _also("config", "args")

    tensor_parallel: TensorParallel = _also("tensor_parallel", "tp", TensorParallel())
    mp_size: Count = 1
    mpu: Any = None
    injection_policy: Any = _also("injection_policy", "injection_dict")

    training_mp_size: _FileCount = 1
    save_mp_checkpoint_path: _SplitCopy = None
    moe: Experts = Experts()
    ep_size: Count = 1
    quant: Quantisation = Quantisation()

    ep_group: AnyHint = _also("ep_group", "expert_group")
    ep_mp_group: AnyHint = _also("ep_mp_group", "expert_mp_group")
    injection_policy_tuple: AnyHint = None
    max_out_tokens: Annotated[Count, HintMark()] = _also("max_out_tokens", "max_tokens", 1024)
    min_out_tokens: _Number = _also("min_out_tokens", "min_tokens", 1)
    moe_experts: AnyHint = Field(default_factory=lambda: [1])
    moe_type: AnyHint = "standard"
    replace_method: AnyHint = "auto"
    return_tuple: _Switch = True
    set_empty_params: _Switch = False
    transposed_mode: _Switch = False
    triangular_masking: _Switch = _also("triangular_masking", "tm", True)
    triton_autotune: _Switch = False
    use_triton: _Switch = False

    @property
    def quantises_weights(self) -> bool:
        quant = self.quant
        is_changed = quant.weight.model_dump() != QuantisedWeights().model_dump()
        return quant.enabled and quant.weight.enabled and (self.dtype == torch.int8 or is_changed)

    @model_validator(mode="before")
    @classmethod
    def _keep_own_dtype(cls, given: Any) -> Any:
        # Null and "auto" leave any other key at its default, which here would cast to fp16.
        dtype = given.get("dtype", "") if isinstance(given, Mapping) else ""
        return {**given, "dtype": "none"} if dtype is None or is_auto(dtype) else given


def check_keys(config: InferenceConfig) -> None:
    """Raise if it has a key that is unknown, or that asks for what is not built.

    As in DeepSpeed, an unknown key is an error: a misspelt `checkpoint` would load nothing.
    `zero` is a section of the training config, whose own checks it gets.
    """
    own = {prefix: s for prefix, s in sections(config) if not prefix.startswith("zero.")}
    errors = [line for prefix, section in own.items() for line in _unknown_keys(prefix, section)]
    if refusals := [line for prefix, section in own.items() for line in _refusals(prefix, section)]:
        errors += ["The config needs what anyzero has not built. Remove these keys:", *refusals]
    if config.zero.stage == 3 and config.keep_module_on_host:
        errors.append("keep_module_on_host does not go with zero.stage 3. Use zero.offload_param.")
    if errors := [*errors, *_quantisation_errors(config)]:
        raise ConfigError("\n".join(errors))
    quant = config.quant
    is_spelt_out = quant.weight.model_fields_set == set(QuantisedWeights.model_fields)
    is_asked_for = quant.model_fields_set and quant.enabled and quant.weight.enabled
    if is_asked_for and not (config.quantises_weights or is_spelt_out):
        warn("quant has only its defaults, so nothing is quantised. For 8 bits, add dtype='int8'.")


def _quantisation_errors(config: InferenceConfig) -> Iterator[str]:
    quant, default = config.quant, QuantisedActivations().model_dump()
    if quant.enabled and quant.activation.enabled and quant.activation.model_dump() != default:
        yield "quant.activation asks for quantised activations, which are not built. Remove it."
    if config.quantises_weights and not quant.qkv.enabled:
        yield "quant.qkv cannot be switched off. Name the layers in quant.weight.post_init_quant."
    if config.zero.zero_quantized_nontrainable_weights:
        yield "zero.zero_quantized_nontrainable_weights is for training. Use dtype='int8'."
    if config.dtype == torch.int8 and not config.quantises_weights:
        yield "dtype is int8, but quant switches the weights' quantisation off. Change either."


def _unknown_keys(prefix: str, section: Section) -> Iterator[str]:
    fields = type(section).model_fields
    names = {key: name for name, field in fields.items() for key in spellings(name, field)}
    for key in section.model_extra or ():
        if key in names:
            yield f"{prefix + key} is another name for {prefix + names[key]}. Give only one."
        elif not is_comment(key):
            nearest = get_close_matches(key, names, n=1)
            nearest = ["zero"] if key == "zero_optimization" else nearest
            advice = f" Did you mean {prefix + nearest[0]!r}?" if nearest else ""
            yield f"init_inference has no key {brief(prefix + key)}.{advice}"


def _refusals(prefix: str, section: Section) -> Iterator[str]:
    for name, field in type(section).model_fields.items():
        mark = mark_of(field)
        if isinstance(mark, NotBuiltMark) and mark.asks_for_it(getattr(section, name)):
            yield f"  {prefix + name} asks for {mark.feature}"
