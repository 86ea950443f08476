"""What every section of the config has in common, and the classes that a key can be in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from anyzero.errors import ConfigError


@dataclass(frozen=True)
class Hint:
    """Marks a key that tunes or logs something, and has no effect here."""


def _switched_on(value: Any) -> bool:
    return bool(value.get("enabled", True) and value if isinstance(value, Mapping) else value)


@dataclass(frozen=True)
class NotBuilt:
    """Marks a key whose feature is missing. Asking for it is an error if results depend on it."""

    feature: str
    asks_for_it: Callable[[Any], bool] = _switched_on
    changes_result: bool = True


def _dtype_name(value: object) -> object:
    name = str(value).lower().removeprefix("torch.")
    spellings = {"float": "fp32", "float32": "fp32", "bfloat16": "bf16", "bfp16": "bf16"}
    return (spellings | {"half": "fp16", "float16": "fp16"}).get(name, name)


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    # Python's json writes Infinity, which Hjson reads as text that runs to the end of the line.
    return value.rstrip(",") if isinstance(value, str) else value


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


DtypeName = Annotated[Literal["fp32", "bf16", "fp16"], BeforeValidator(_dtype_name)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_number)]
Stage = Annotated[
    Literal[0, 1, 2, 3], BeforeValidator(lambda v: int(v) if v in ("0", "1", "2", "3") else v)
]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_number)]
"""Sizes are often written as `5e8`, and some clients compute ones with fractions."""

AmountHint = Annotated[Amount | None, Hint()]
SwitchHint = Annotated[bool | None, Hint()]
SectionHint = Annotated[dict[str, Any] | None, Hint()]
AnyHint = Annotated[Any, Hint()]


class Section(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True, populate_by_name=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, given: Any) -> Any:
        # "auto" is a client's to fill in. Where none has, it leaves the default, as null does.
        if not isinstance(given, Mapping):
            return given
        return {
            key: value for key, value in given.items() if value is not None and not is_auto(value)
        }


ModelT = TypeVar("ModelT", bound=BaseModel)


def validate(model: type[ModelT], given: Mapping[str, Any], prefix: str = "") -> ModelT:
    """Validate, and report each bad value with its key's path and what is allowed."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        lines = []
        for problem in error.errors():
            path = prefix + ".".join(map(str, problem["loc"]))
            allowed = problem["msg"].removeprefix("Value error, ").replace("Input", "it", 1)
            if problem["type"] == "model_type":
                allowed = 'it should be a section, as in {"key": value}'
            given_value = "missing" if problem["type"] == "missing" else repr(problem["input"])
            lines.append(f"  {path} is {given_value}: {allowed}.")
        raise ConfigError("\n".join(["The config has a bad value:", *lines])) from None
