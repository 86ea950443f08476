"""Put each key of a config in its class."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from enum import Enum
from functools import cache
from typing import Any

from pydantic import AliasChoices
from pydantic.fields import FieldInfo

from anyzero.config.reader import is_comment
from anyzero.config.schema import Config
from anyzero.config.section import HintMark, NotBuiltMark, Section, is_auto

# TRL, and the trainers that copy it, put these at the top of a reference model's config. DeepSpeed
# ignores them, and a warning would be of no use to somebody who did not write them.
_FROM_TRL = {
    "zero_optimization.reduce_bucket_size",
    "zero_optimization.stage3_param_persistence_threshold",
    "zero_optimization.stage3_prefetch_bucket_size",
}


class KeyClass(Enum):
    """What anyzero does with a key. docs/configuration.md explains each class."""

    HONOURED = "honoured"
    HINT = "hint"
    NOT_BUILT = "not built"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Key:
    """A key that the user's config gives, with its class and anything to say about it."""

    path: str
    canonical_path: str
    """The same, under the key's present name."""
    value: Any
    kind: KeyClass
    warning: str = ""
    refusal: str = ""


def classify(
    given: Mapping[str, Any], section: Section, prefix: str = "", canonical_prefix: str = ""
) -> Iterator[Key]:
    """The keys that were given, in their order. `section` is what they were validated into."""
    fields = type(section).model_fields
    names = {key: name for name, field in fields.items() for key in spellings(name, field)}
    for key, value in given.items():
        path = prefix + key
        if (name := names.get(key)) is None:
            if key in _FROM_TRL and not prefix:
                yield Key(path, path, value, KeyClass.HINT)
            elif not is_comment(key):
                advice = _advice(canonical_prefix, key, section)
                yield Key(path, path, value, KeyClass.UNKNOWN, f"is ignored. {advice}")
            continue
        choices, setting = spellings(name, fields[name]), getattr(section, name)
        canonical = canonical_prefix + choices[0]
        if (used := next((c for c in choices if _has_value(given.get(c))), key)) != key:
            warning = f"is ignored. The same setting is also given as {prefix + used!r}."
            yield Key(path, path, value, KeyClass.UNKNOWN, warning if _has_value(value) else "")
        elif isinstance(setting, Section) and isinstance(value, Mapping) and value:
            yield from classify(value, setting, f"{path}.", f"{canonical}.")
        elif isinstance(mark := mark_of(fields[name]), NotBuiltMark):
            counts = _has_value(value) and getattr(section, "enabled", True)
            refusal = f"asks for {mark.feature}" if counts and mark.asks_for_it(setting) else ""
            warning = "" if refusal else _warning(fields[name], setting)
            yield Key(path, canonical, value, KeyClass.NOT_BUILT, warning, refusal)
        elif mark:
            yield Key(path, canonical, value, KeyClass.HINT, _warning(fields[name], setting))
        else:
            yield Key(path, canonical, value, KeyClass.HONOURED)


def _warning(field: FieldInfo, setting: Any) -> str:
    for mark in field.metadata:
        if isinstance(mark, HintMark) and mark.missed and mark.asks_for_it(setting):
            return f"has no effect: {mark.missed} is not built. {mark.instead}".strip()
    return ""


def mark_of(field: FieldInfo) -> HintMark | NotBuiltMark | None:
    return next(
        (mark for mark in field.metadata if isinstance(mark, HintMark | NotBuiltMark)), None
    )


def spellings(name: str, field: FieldInfo) -> list[str]:
    """The field's keys. The first is its present name, which wins over the others."""
    aliases = field.validation_alias
    return list(map(str, aliases.choices)) if isinstance(aliases, AliasChoices) else [name]


def sections(section: Section, prefix: str = "") -> Iterator[tuple[str, Section]]:
    """The section and all those inside it, each with the prefix of its keys."""
    yield prefix, section
    for name in type(section).model_fields:
        if isinstance(inner := getattr(section, name), Section):
            yield from sections(inner, f"{prefix}{name}.")


def _has_value(value: object) -> bool:
    return value is not None and not is_auto(value)


@cache
def _homes(nearest_section: str) -> dict[str, str]:
    """Each real key's section. Of several, it is the given one or else the first."""
    homes: dict[str, str] = {}
    for home, section in sections(Config()):
        for name, field in type(section).model_fields.items():
            for spelling in spellings(name, field):
                if home == nearest_section or spelling not in homes:
                    homes[spelling] = home
    return homes


def _is_path(parts: list[str], section: Section) -> bool:
    """Whether the parts lead from the section to a real key, or into one that holds any keys."""
    for name, field in type(section).model_fields.items():
        if parts[0] in spellings(name, field):
            inner = getattr(section, name)
            return not (parts[1:] and isinstance(inner, Section)) or _is_path(parts[1:], inner)
    return False


def _advice(prefix: str, key: str, section: Section) -> str:
    if _is_path(parts := key.split("."), section):
        nested = ": {".join(map(json.dumps, parts)) + ": ..." + "}" * (len(parts) - 1)
        return f"As in DeepSpeed, a dot does not open a section. Write {nested}."
    homes = _homes(prefix)
    if nearest := get_close_matches(parts[-1].strip().lower(), homes, n=1):
        nested = ", with each section as an object of its own" if "." in key else ""
        return f"Did you mean {homes[nearest[0]] + nearest[0]!r}{nested}?"
    return "anyzero knows no key like it."
