"""The keys that quantise weights for inference: `weight_quantization`, and `quant.weight`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from anyzero.config.section import Count, Section

WeightElement = Literal[
    "int8", "int4", "fp8_e4m3", "fp8_e5m2", "fp6_e3m2", "fp6_e2m3", "fp4_e2m1", "fp12_e4m7"
]
BlockSize = Annotated[Count, Field(le=1 << 16, multiple_of=32)]


def _along_rows(dim: int) -> int:
    if dim not in (1, -1):
        raise ValueError("Input should be 1, since only groups that lie along rows are built")
    return dim


class Grouping(BaseModel):
    """How some layers' weights are quantised."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    num_bits: Literal[4, 8] = 8
    group_size: BlockSize | None = None
    group_dim: Annotated[int, AfterValidator(_along_rows)] = 1
    symmetric: bool = True


def _grouping(given: dict[str, Any]) -> dict[str, Any]:
    Grouping.model_validate(given)
    return given


_GroupingKeys = Annotated[dict[str, Any], AfterValidator(_grouping)]


class QuantisedWeights(Section):
    """The `quant.weight` section of `init_inference`."""

    enabled: bool = True
    num_bits: Literal[4, 8] = 8
    """The width of the linear layers' weights, unless one of the last two keys chooses layers."""
    q_type: Literal["symmetric", "asymmetric"] = "symmetric"
    """Codes are always symmetric, so `asymmetric` is refused."""
    q_groups: Count = 1
    """Groups have a size here and not a number, so any other value is refused."""
    quantized_initialization: _GroupingKeys = Field(default_factory=dict)
    """The `num_bits` and the `group_size` of every linear layer and embedding."""
    post_init_quant: dict[str, _GroupingKeys] = Field(default_factory=dict)
    """The same, for the layers that have a given text in their names."""

    @model_validator(mode="after")
    def _check_widths(self) -> "QuantisedWeights":
        if self.num_bits != 8 and (self.quantized_initialization or self.post_init_quant):
            raise ValueError(
                "Input should have num_bits inside quantized_initialization or post_init_quant, "
                "and not beside them"
            )
        return self


class WeightQuantisation(QuantisedWeights):
    """The `weight_quantization` section."""

    enabled: bool = False
    """Keep weights that are not trained in fewer bits. Any other key here switches it on."""

    @model_validator(mode="before")
    @classmethod
    def _switch_on(cls, given: Any) -> Any:
        if isinstance(given, bool):
            return {"enabled": given}
        return {"enabled": True, **given} if isinstance(given, Mapping) and given else given
