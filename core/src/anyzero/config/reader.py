"""Turn a config file into a dict. Like DeepSpeed, we read Hjson, of which JSON is a subset."""

import math
import os
import re
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, SupportsIndex, TypeAlias

import hjson

from anyzero._text import brief
from anyzero.errors import ConfigError

ConfigSource: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 32
MAX_KEYS = 1_000
MAX_VALUES = 10_000
MAX_PARSE_SECONDS = 1.0
COMMENT_PREFIXES = ("_", "#", "//", "$", "comment")

_NOT_FINITE = re.compile(r":\s*-?(Infinity|NaN)[ \t]*(}|,[ \t]*\S)")
"""Python's json writes these. Hjson reads them as text that runs to the end of the line."""


def read_config(source: ConfigSource) -> dict[str, Any]:
    if not isinstance(source, Mapping | str | os.PathLike):
        raise ConfigError(f"The config must be a dict or a path, not a {type(source).__name__}.")
    name = "The config" if isinstance(source, Mapping) else f"The config {brief(os.fspath(source))}"
    try:
        document = source if isinstance(source, Mapping) else _parse(_read_text(Path(source)))
        _check_size(document)
    except hjson.HjsonDecodeError as error:
        problem = f"does not parse, at line {error.lineno}, column {error.colno}: {error.msg}"
        if found := _NOT_FINITE.search(error.doc):
            problem += f". Put {found[1]} in quotes, or at the end of its line"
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
    if "\0" in str(path):
        raise ValueError("cannot be read: its path has a NUL character")
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise ValueError("is larger than 1 MB. Check that the path names the right file")
    if not text.strip():
        raise ValueError("is empty")
    if text.lstrip().startswith("```"):
        raise ValueError("is inside a Markdown fence. Remove the lines that start with ```")
    return text


def _parse(text: str) -> Any:
    try:
        return hjson.loads(
            _TimedText(text),
            object_pairs_hook=_without_duplicates,
            parse_float=_finite,
            parse_int=_whole,
        )
    except IndexError:  # how hjson meets the end of the text inside a comment or a string
        raise hjson.HjsonDecodeError("Unexpected end of the file", text, len(text)) from None


class _TimedText(str):
    """Text that ends its parser's work when time is up. hjson is quadratic on some long lines."""

    def __init__(self, text: str) -> None:
        self._reads, self._deadline = 0, time.thread_time() + MAX_PARSE_SECONDS

    def __getitem__(self, index: SupportsIndex | slice) -> str:
        self._reads += 1
        if self._reads % 64 == 0 and time.thread_time() > self._deadline:
            raise ValueError(
                f"takes over {MAX_PARSE_SECONDS:g} s to parse. Check that it is the right file"
            )
        return str.__getitem__(self, index)


def _finite(number: str) -> float:
    if math.isinf(value := float(number)):
        raise ValueError(
            f"has the number {brief(number)}, which is too large. For no limit, write Infinity"
        )
    return value


def _whole(number: str) -> int:
    _finite(number)
    return int(number)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1 and not is_comment(key):
            raise ValueError(f"gives the key {brief(key)} {count} times in one object. Keep one")
    return dict(pairs)


def _check_size(document: object) -> None:
    """Level by level, so that a dict that holds itself is no trouble."""
    level, keys, values = [document], 0, 0
    for _ in range(MAX_DEPTH + 1):
        containers = [each for each in level if isinstance(each, Mapping | list)]
        if not containers:
            return
        keys += sum(len(each) for each in containers if isinstance(each, Mapping))
        values += sum(map(len, containers))
        if keys > MAX_KEYS or values > MAX_VALUES:
            raise ValueError(
                f"has more than {MAX_KEYS:,} keys or {MAX_VALUES:,} values. Keep data out of it"
            )
        level = [
            value
            for each in containers
            for value in (each.values() if isinstance(each, Mapping) else each)
        ]
    raise RecursionError


def is_comment(key: str) -> bool:
    return key.lower().startswith(COMMENT_PREFIXES)
