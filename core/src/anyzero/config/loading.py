"""Validate a config, refuse what is not built, and warn of keys that mean nothing."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from pydantic import AliasChoices
from pydantic.fields import FieldInfo

from anyzero.config.reader import is_comment
from anyzero.config.schema import Config
from anyzero.config.section import NotBuilt, Section, validate
from anyzero.errors import ConfigError, warn


def parse_config(document: Mapping[str, Any]) -> Config:
    config = validate(Config, document)
    refusals = []
    for prefix, section in _sections(config):
        for key in section.model_extra or {}:
            if not is_comment(key):
                warn(f"The config key {prefix + key!r} is ignored. {_advice(config, prefix, key)}")
        for key, mark in _features_asked_for(section):
            if mark.changes_result:
                refusals.append(f"  {prefix}{key} asks for {mark.feature}")
            else:
                warn(
                    f"The config key {prefix + key!r} has no effect: {mark.feature} is not built "
                    "yet. Training gives the same result, with all of its state on the device."
                )
    if refusals:
        heading = "The config needs what anyzero has not built. Remove or switch off these keys:"
        raise ConfigError("\n".join([heading, *refusals]))
    return config


def _sections(section: Section, prefix: str = "") -> Iterator[tuple[str, Section]]:
    yield prefix, section
    for name in type(section).model_fields:
        if isinstance(inner := getattr(section, name), Section):
            yield from _sections(inner, f"{prefix}{name}.")


def _features_asked_for(section: Section) -> Iterator[tuple[str, NotBuilt]]:
    for name, field in type(section).model_fields.items():
        for mark in field.metadata if name in section.model_fields_set else ():
            if isinstance(mark, NotBuilt) and mark.asks_for_it(getattr(section, name)):
                yield name, mark


def _advice(config: Config, prefix: str, key: str) -> str:
    homes: dict[str, str] = {}
    for home, section in _sections(config):
        for name, field in type(section).model_fields.items():
            for spelling in _spellings(name, field):
                if home == prefix or spelling not in homes:
                    homes[spelling] = home
    if homes.get(key) == prefix:
        return "The same setting is also given under its other name."
    if nearest := get_close_matches(key, homes, n=1):
        return f"Did you mean {homes[nearest[0]] + nearest[0]!r}?"
    return "anyzero knows no key like it."


def _spellings(name: str, field: FieldInfo) -> list[str]:
    aliases = field.validation_alias
    return list(map(str, aliases.choices)) if isinstance(aliases, AliasChoices) else [name]
