"""The settings that a config comes to, with its defaults and old names worked in."""

from collections.abc import Iterator
from typing import Any

from anyzero.config.keys import mark_of, sections, spellings
from anyzero.config.loading import Review
from anyzero.config.section import Section, is_auto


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
    for prefix, section in sections(config):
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
