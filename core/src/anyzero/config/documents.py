"""The config's reference page and JSON Schema. `python -m anyzero.config.documents docs`."""

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from anyzero.config.keys import mark_of, sections, spellings
from anyzero.config.reader import COMMENT_PREFIXES
from anyzero.config.schema import Config
from anyzero.config.section import DTYPE_SPELLINGS, NotBuiltMark, Section

_INTRODUCTION = """\
# Config reference

Every key that anyzero knows. [Configuration](configuration.md) explains the classes of key.
`python -m anyzero.config.documents docs` writes this page and [the schema](config.schema.json).
"""


def documents() -> dict[str, str]:
    """Each document's text, by its file name."""
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "An anyzero config",
        "$defs": {"unset": {"enum": ["auto", None]}},
        **_section_schema(Config()),
    }
    return {
        "config-reference.md": "\n".join([_INTRODUCTION, *_reference()]),
        "config.schema.json": json.dumps(schema, indent=1) + "\n",
    }


def _reference() -> Iterator[str]:
    for prefix, section in sections(Config()):
        rows, hints, missing, missed = [], [], [], []
        for name, field in type(section).model_fields.items():
            first, *others = (f"`{key}`" for key in spellings(name, field))
            key = f"{first} (or {', '.join(others)})" if others else first
            if isinstance(mark := mark_of(field), NotBuiltMark):
                missing.append(f"| {key} | {mark.feature} |")
            elif mark and mark.missed:
                missed.append(f"| {key} | {mark.missed} |")
            elif mark:
                hints.append(key)
            elif not isinstance(getattr(section, name), Section):
                default = _default(getattr(section, name))
                shown = "" if default is None else f"`{json.dumps(default)}`"
                meaning = " ".join((field.description or "").split())
                rows.append(f"| {key} | {_in_words(_values(field))} | {shown} | {meaning} |")
        yield f"## `{prefix[:-1]}`\n" if prefix else "## Top level\n"
        if rows:
            yield from ("| Key | Values | Default | Meaning |", "|---|---|---|---|", *rows, "")
        if missing:
            yield from ("| Not built | Refused if it asks for |", "|---|---|", *missing, "")
        if missed:
            yield from ("| No effect | Warned of if it asks for |", "|---|---|", *missed, "")
        if hints:
            yield f"Accepted, with no effect: {', '.join(hints)}.\n"


def _section_schema(section: Section) -> dict[str, Any]:
    properties: dict[str, Any] = {}
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        values = _section_schema(value) if isinstance(value, Section) else _values(field)
        if "fp32" in values.get("enum", ()):
            names = [*values["enum"], *DTYPE_SPELLINGS]
            values = {"enum": [*names, *(f"torch.{name}" for name in names)]}
        entry: dict[str, Any] = {"anyOf": [values, {"$ref": "#/$defs/unset"}]} if values else {}
        if name == "zero_optimization":
            entry["anyOf"].append({"type": "boolean"})
        if isinstance(mark := mark_of(field), NotBuiltMark):
            entry["description"] = f"Refused if it asks for {mark.feature}."
        elif mark:
            entry["description"] = "Accepted, with no effect."
        elif not isinstance(value, Section):
            facts = {"description": field.description, "default": _default(value)}
            entry |= {key: fact for key, fact in facts.items() if fact is not None}
        properties |= dict.fromkeys(spellings(name, field), entry)
    comments = "^(" + "|".join(prefix.replace("$", r"\$") for prefix in COMMENT_PREFIXES) + ")"
    return {
        "type": "object",
        "properties": properties,
        "patternProperties": {comments: {}},
        "additionalProperties": False,
    }


def _values(field: FieldInfo) -> dict[str, Any]:
    """The schema of what the key may be set to, in the keywords that pydantic's versions share."""
    annotated: Any = Annotated[(field.annotation, *field.metadata, None)]
    schema = TypeAdapter(annotated).json_schema()
    schema = schema.get("anyOf", [schema])[0]  # the other choice is null
    names = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum"}
    kept = ("enum",) if "enum" in schema else ("type", "items", *names.values())
    schema = {names.get(keyword, keyword): value for keyword, value in schema.items()}
    return {keyword: schema[keyword] for keyword in kept if keyword in schema}


def _in_words(values: dict[str, Any]) -> str:
    if "enum" in values:
        return ", ".join(f"`{json.dumps(choice)}`" for choice in values["enum"])
    signs = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤"}
    bounds = [f"{sign} {values[keyword]:g}" for keyword, sign in signs.items() if keyword in values]
    return f"{values.get('type', 'any')} {' and '.join(bounds)}".strip()


def _default(value: object) -> Any:
    if isinstance(value, float):
        if math.isinf(value):
            return None
        return int(value) if value.is_integer() else value
    return to_jsonable_python(value)


if __name__ == "__main__":
    for file_name, text in documents().items():
        Path(sys.argv[1], file_name).write_text(text, encoding="utf-8")
