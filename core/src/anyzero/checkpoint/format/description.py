"""What a checkpoint records of a transformers or peft model, as the manifest's `pretrained`."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from anyzero.checkpoint.format import bounded_json
from anyzero.checkpoint.format.manifest import NAME, Manifest, damaged


class LoraLayer(BaseModel):
    """How one layer's adapters add to a parameter of the layer that it wraps."""

    scalings: dict[str, float]
    """For each adapter that forward applies."""
    transposed: bool = False
    """Whether the parameter has its inputs before its outputs, as an embedding does."""
    parameter: str = "weight"
    experts: int = 1


class Description(BaseModel):
    """The facts about a model that its state dict lacks, and that an export needs."""

    architecture: str | None = None
    """The name of its transformers class."""
    generation_config: str | None = None
    conversions: list[str] | None = None
    """Those that `from_pretrained` applied to its names. `None` stands for the class's usual."""
    adapters: dict[str, str] = {}
    """The text of each one's `adapter_config.json`."""
    active: list[str] = []
    layers: dict[str, LoraLayer] = {}
    copies: dict[str, str] = {}
    """For each module in `modules_to_save`, the adapter whose copy of it forward runs."""
    has_merged_layers: bool = False
    obstacle: str | None = None
    """Why its adapters cannot be merged."""


def description_in(manifest: Manifest, folder: Path) -> Description:
    """It is empty for any other model, and for a checkpoint of release 0.1.0."""
    try:
        return bounded_json.parse(Description, manifest.pretrained or "{}")
    except ValueError as error:
        raise damaged(folder / NAME, error) from None


def json_object(text: str | bytes, origin: Path, what: str = "it") -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError):
        raise damaged(origin, f"{what} is no JSON object") from None
