"""What the user says of a checkpoint where its files are silent. This does not import torch."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from fnmatch import fnmatchcase
from typing import NamedTuple

from anyzero.errors import CheckpointError


class ExpertLayout(str, Enum):
    """How the model keeps the experts that AutoEP took from it."""

    stacked = "stacked"
    """A tensor for all experts, each as an `nn.Linear` has its weight. transformers 5 does this."""
    transposed = "transposed"
    listed = "listed"


class Cut(NamedTuple):
    """A tensor that was cut along a dimension. In a fused one, each part was cut on its own."""

    dim: int
    parts: Sequence[int] = ()
    """The parts' sizes, in proportion. It is empty if nothing says whether the tensor is fused."""


class Copied(NamedTuple):
    """A tensor of which each rank had all."""

    must_agree: bool = True


@dataclass(frozen=True)
class ImportOptions:
    """The options of `anyzero checkpoint import`."""

    splits: Sequence[tuple[str, Cut | Copied]] = ()
    tied: Mapping[int, str] = field(default_factory=dict)
    """The key of the `TiedLayerSpec` at each of some layers."""
    experts: ExpertLayout = ExpertLayout.stacked
    weights_only: bool = False

    def split_of(self, name: str) -> Cut | Copied | None:
        return next((how for pattern, how in self.splits if fnmatchcase(name, pattern)), None)


def parse_split(text: str) -> tuple[str, Cut | Copied]:
    pattern, _, how = text.rpartition("=")
    if pattern and how in ("whole", "first"):
        return pattern, Copied(must_agree=how == "whole")
    if pattern and (match := re.fullmatch(r"(\d+)(?::([1-9]\d*(?:,[1-9]\d*)*))?", how)):
        sizes = match[2].split(",") if match[2] else ()
        return pattern, Cut(int(match[1]), [int(size) for size in sizes])
    raise CheckpointError(
        f"--split is {text!r}. Give a pattern of names and how they were split, such as "
        "'*.down.weight=1', '*.qkv.*=0:4,1,1' or '*=whole'."
    )


def parse_tied(text: str) -> tuple[int, str]:
    if match := re.fullmatch(r"(\d+)=(.+)", text):
        return int(match[1]), match[2]
    raise CheckpointError(f"--tied is {text!r}. Give a layer's number and its key, as in 0=embed.")
