"""What every section of the config has in common, and the classes that a key can be in."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from anyzero._text import brief
from anyzero.errors import ConfigError

MAX_PATH_BYTES = 4096
_MOST_PROBLEMS_SHOWN = 20

DTYPE_SPELLINGS = {
    "float": "fp32",
    "float32": "fp32",
    "bfloat16": "bf16",
    "bfp16": "bf16",
    "half": "fp16",
    "float16": "fp16",
}


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def switched_on(value: Any) -> bool:
    """Whether a switch is on, or a section has settings and does not say that it is off."""
    if isinstance(value, Mapping):
        return bool(value) and switched_on(value.get("enabled", True))
    return bool(value) and str(value).strip().lower() not in ("false", "auto")


def is_present(value: Any) -> bool:
    """For a section that is on as soon as it is there, even if it is empty."""
    return value == {} or switched_on(value)


def has_any_on(*keys: str) -> Callable[[Any], bool]:
    """For a section that has switches of its own."""
    return lambda value: isinstance(value, Mapping) and any(switched_on(value.get(k)) for k in keys)


def says_enabled(value: Any) -> bool:
    """For a section that is off unless it says `"enabled": true`."""
    return switched_on(value.get("enabled") if isinstance(value, Mapping) else value)


@dataclass(frozen=True)
class HintMark:
    """The mark of a key that has no effect here, and that the result does not depend on."""

    missed: str = ""
    """The system that it switches on, if anyzero lacks that. The user is then warned."""
    asks_for_it: Callable[[Any], bool] = says_enabled
    instead: str = ""
    """What to use in its place, as a sentence."""


@dataclass(frozen=True)
class NotBuiltMark:
    """The mark of a key whose feature is missing and would change the result."""

    feature: str
    asks_for_it: Callable[[Any], bool] = switched_on


def _dtype_name(value: object) -> object:
    name = str(value).lower().removeprefix("torch.")
    return DTYPE_SPELLINGS.get(name, name)


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    # Python's json writes Infinity, which Hjson reads as text that runs to the end of the line.
    return value.rstrip(",") if isinstance(value, str) else value


def check_path(text: str) -> None:
    """Raise unless the system could take it as a path."""
    try:
        encoded = os.fsencode(text)
    except UnicodeEncodeError:
        raise ValueError("Input should be a path, with only characters that one can hold") from None
    if b"\0" in encoded:
        raise ValueError("Input should be a path, with no NUL character")
    if len(encoded) > MAX_PATH_BYTES:
        raise ValueError(f"Input should be a path of at most {MAX_PATH_BYTES:,} bytes")


def _location(path: Path) -> Path:
    check_path(str(path))
    return Path(os.path.expanduser(path))  # noqa: PTH111


AS_DTYPE_NAME = BeforeValidator(_dtype_name)
DtypeName = Annotated[Literal["fp32", "bf16", "fp16"], AS_DTYPE_NAME]


def _regular_expression(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"Input should be a regular expression ({error})") from None
    return text


RegularExpression = Annotated[str, AfterValidator(_regular_expression)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_number)]
Index = Annotated[int, Field(ge=0), BeforeValidator(_number)]
Stage = Annotated[
    Literal[0, 1, 2, 3], BeforeValidator(lambda v: int(v) if v in ("0", "1", "2", "3") else v)
]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_number)]
"""Sizes are often written as `5e8`, and some clients compute ones with fractions."""
Location = Annotated[Path, AfterValidator(_location)]
OptionalLocation = Annotated[Location | None, BeforeValidator(lambda path: path or None)]

AmountHint = Annotated[Amount | None, HintMark()]
SwitchHint = Annotated[bool | None, HintMark()]
SectionHint = Annotated[dict[str, Any] | None, HintMark()]
AnyHint = Annotated[Any, HintMark()]


class Section(BaseModel):
    """One JSON object of the config. It keeps unknown keys, so that they can be reported."""

    model_config = ConfigDict(
        extra="allow",
        frozen=True,
        populate_by_name=True,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, given: Any) -> Any:
        # "auto" is a client's to fill in. Where none has, it leaves the default, as null does.
        if not isinstance(given, Mapping):
            return given
        return {
            key: value.value if isinstance(value, Enum) else value  # such as OffloadDeviceEnum.cpu
            for key, value in given.items()
            if value is not None and not is_auto(value)
        }


ModelT = TypeVar("ModelT", bound=BaseModel)


def validate(model: type[ModelT], given: Mapping[str, Any], prefix: str = "") -> ModelT:
    """Validate, and report each bad value with its key's path and what is allowed."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        lines = []
        for problem in error.errors()[:_MOST_PROBLEMS_SHOWN]:
            path = prefix + ".".join(map(str, problem["loc"]))
            allowed = problem["msg"].removeprefix("Value error, ").replace("Input", "it", 1)
            if problem["type"] == "model_type":
                allowed = 'it should be a section, as in {"key": value}'
            given_value = "missing" if problem["type"] == "missing" else brief(problem["input"])
            lines.append(f"  {path} is {given_value}: {allowed}.")
        if (rest := error.error_count() - len(lines)) > 0:
            lines.append(f"  And {rest:,} more.")
        raise ConfigError("\n".join(["The config has a bad value:", *lines])) from None
