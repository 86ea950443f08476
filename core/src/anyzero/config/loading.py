"""Validate a config, refuse what cannot train, and say what each key comes to."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from anyzero._text import brief
from anyzero.config.keys import Key, classify, mark_of, sections, spellings
from anyzero.config.schema import Config
from anyzero.config.section import Section, is_auto, validate
from anyzero.errors import ConfigError, warn

_ZERO = "zero_optimization."


@dataclass(frozen=True)
class Review:
    """A validated config, with the class of each key given, and its warnings and errors."""

    config: Config
    keys: list[Key]
    warnings: list[str]
    errors: list[str]


def parse_config(document: Mapping[str, Any]) -> Config:
    found = review(document)
    for warning in found.warnings:
        warn(warning)
    if found.errors:
        raise ConfigError("\n".join(found.errors))
    return found.config


def review(document: Mapping[str, Any], *, client_fills_auto: bool = False) -> Review:
    """All that can be said of a config by itself. Only a bad value raises."""
    config = validate(Config, document)
    keys = list(classify(document, config))
    undecided = {key.path for key in keys if client_fills_auto and is_auto(key.value)}
    warnings = [f"The config key {brief(key.path)} {key.warning}" for key in keys if key.warning]
    if f"{_ZERO}stage" not in undecided:
        warnings += [*_idle_offload(config), *_idle_quantised_gathers(config)]
    zero = config.zero_optimization
    if zero.zeropp_loco_param is not None and not zero.zero_quantized_gradients:
        warnings.append(
            f"The config key '{_ZERO}zeropp_loco_param' has no effect without "
            "zero_quantized_gradients, whose errors it feeds back."
        )
    may_be_narrow = config.narrow_keys or {"bf16.enabled", "fp16.enabled"} & undecided
    if config.data_types.rounding_seed and not may_be_narrow:
        warnings.append(
            "The config key 'data_types.rounding_seed' has no effect, because the master weights "
            "and the optimizer's state are in fp32."
        )
    warnings += config.data_efficiency.warnings()
    errors = list(_conflicts(config, undecided))
    if refusals := [f"  {key.path} {key.refusal}" for key in keys if key.refusal]:
        heading = "The config needs what anyzero has not built. Remove or switch off these keys:"
        errors.append("\n".join([heading, *refusals]))
    return Review(config, keys, warnings, errors)


def _idle_offload(config: Config) -> Iterator[str]:
    zero = config.zero_optimization
    for new, old in ("offload_optimizer", "cpu_offload"), ("offload_param", "cpu_offload_param"):
        section, old_switch = getattr(zero, new), getattr(zero, old)
        if zero.stage < section.lowest_stage and (section.enabled or old_switch):
            yield (
                f"The config key {_ZERO + (new if section.enabled else old)!r} has no effect at "
                f"stage {zero.stage}. Offloading starts at stage {section.lowest_stage} for it."
            )
        elif old_switch and "device" in section.model_fields_set and section.device != "cpu":
            yield f"The config key {_ZERO + old!r} has no effect, because {new}.device is given."


def _idle_quantised_gathers(config: Config) -> Iterator[str]:
    zero, key = config.zero_optimization, f"'{_ZERO}zero_quantized_weights'"
    if zero.zero_quantized_weights and zero.stage == 0:
        yield f"The config key {key} has no effect at stage 0, which gathers no weights."
    elif zero.zero_quantized_weights and not zero.rounds_weights:
        yield (
            f"The config key {key} has no effect at stage {zero.stage}, as in DeepSpeed. It does "
            f"with {_ZERO}allow_rounded_parameters, but the model's state_dict is then rounded too."
        )
    elif zero.allow_rounded_parameters and not zero.zero_quantized_weights:
        yield f"The config key '{_ZERO}allow_rounded_parameters' has no effect without {key}."


def _conflicts(config: Config, undecided: Collection[str]) -> Iterator[str]:
    if config.fp16.enabled and config.bf16.enabled:
        yield "fp16.enabled and bf16.enabled are both true. Switch one of them off."
    zero = config.zero_optimization
    for key in "nontrainable_weights_format", "nontrainable_weights_block_size":
        is_changed = getattr(zero, key) != type(zero).model_fields[key].default
        if is_changed and not zero.zero_quantized_nontrainable_weights:
            yield f"{_ZERO}{key} needs {_ZERO}zero_quantized_nontrainable_weights to be true."
    types = config.data_types
    is_given = "optimizer_state_dtype" in types.model_fields_set
    if is_given and types.optimizer_state_dtype != config.optimizer_state_dtype:
        yield (
            "bf16.bf16_optimizer_states is true, but data_types.optimizer_state_dtype is "
            f"{types.optimizer_state_dtype}. Remove one of them."
        )
    for key, offload in (
        (f"{_ZERO}offload_optimizer", config.optimizer_offload),
        (f"{_ZERO}offload_param", config.parameter_offload),
    ):
        path = f"{key}.nvme_path"
        if offload.device == "nvme" and offload.nvme_path is None and path not in undecided:
            yield f"{key}.device is 'nvme', so {path} must name a folder for its files."


def effective_settings(found: Review) -> Iterator[tuple[str, Any]]:
    """Each honoured key's present name and its value. What is switched off shows only that."""
    config = found.config
    undecided = {key.canonical_path for key in found.keys if is_auto(key.value)}
    offload = {
        "offload_optimizer": config.optimizer_offload,
        "offload_param": config.parameter_offload,
    }
    if "zero_optimization.stage" not in undecided:
        zero = config.zero_optimization.model_copy(update=offload)
        config = config.model_copy(update={"zero_optimization": zero})
    dtypes = {key: getattr(config, key) for key in ("grad_accum_dtype", "optimizer_state_dtype")}
    config = config.model_copy(update={"data_types": config.data_types.model_copy(update=dtypes)})
    for prefix, section in sections(config):
        if section is config.autotuning and not section.model_fields_set:
            continue  # it has no switch, and only the tuner reads it
        for name, field in type(section).model_fields.items():
            path, value = prefix + spellings(name, field)[0], getattr(section, name)
            if mark_of(field) or name.startswith("cpu_offload"):
                continue
            if path in undecided:
                yield path, "auto"
            elif not isinstance(value, Section):
                yield path, value
            is_switch = name in ("enabled", "device")
            if is_switch and path not in undecided and not getattr(section, "enabled", True):
                break
