"""Turn a config file into a dict. Like DeepSpeed, we read Hjson, of which JSON is a subset."""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import hjson

from anyzero.errors import ConfigError

ConfigSource: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 32
COMMENT_PREFIXES = ("_", "#", "//", "$", "comment")


def read_config(source: ConfigSource) -> dict[str, Any]:
    if not isinstance(source, Mapping | str | os.PathLike):
        raise ConfigError(f"The config must be a dict or a path, not a {type(source).__name__}.")
    name = "The config" if isinstance(source, Mapping) else f"The config {os.fspath(source)!r}"
    try:
        document = source if isinstance(source, Mapping) else _parse(_read_text(Path(source)))
        _check_depth(document, MAX_DEPTH)
    except hjson.HjsonDecodeError as error:
        problem = f"does not parse, at line {error.lineno}, column {error.colno}: {error.msg}"
    except UnicodeDecodeError:
        problem = "is not UTF-8 text. Save it as UTF-8"
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except RecursionError:
        problem = f"is nested more than {MAX_DEPTH} deep"
    except ValueError as error:
        problem = str(error)
    else:
        if isinstance(document, Mapping):
            return dict(document)
        problem = "must hold an object, with keys and values between { and }"
    raise ConfigError(f"{name} {problem}.")


def _read_text(path: Path) -> str:
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise ValueError("is larger than 1 MB. Check that the path names the right file")
    if not text.strip():
        raise ValueError("is empty")
    return text


def _parse(text: str) -> Any:
    try:
        return hjson.loads(text, object_pairs_hook=_without_duplicates)
    except IndexError:  # how hjson meets the end of the text inside a comment or a string
        raise hjson.HjsonDecodeError("Unexpected end of the file", text, len(text)) from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1 and not is_comment(key):
            raise ValueError(f"gives the key {key!r} {count} times in one object. Keep one")
    return dict(pairs)


def _check_depth(value: object, levels_left: int) -> None:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list):
        if not levels_left:
            raise RecursionError
        for inner in value:
            _check_depth(inner, levels_left - 1)


def is_comment(key: str) -> bool:
    return key.lower().startswith(COMMENT_PREFIXES)
