"""What a model that has been cut into stages looks like to the runtime that runs them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

Tensors = Sequence[torch.Tensor | None]
"""What passes between two stages. Count, shapes and dtypes may differ between micro-batches.

One that is in host memory arrives there, without any wait for the device.
"""


@dataclass(frozen=True)
class Placement:
    """Which rank of the `pp` axis runs each stage. Stages are numbered in the model's order."""

    ranks: int
    stages_per_rank: int = 1
    turns_back: bool = False
    """Whether every second round of stages goes from the last rank to the first, as in a V."""

    @property
    def stages(self) -> int:
        return self.ranks * self.stages_per_rank

    def rank_of(self, stage: int) -> int:
        rounds, rank = divmod(stage, self.ranks)
        return self.ranks - 1 - rank if self.turns_back and rounds % 2 else rank

    def stages_of(self, rank: int) -> list[int]:
        return [stage for stage in range(self.stages) if self.rank_of(stage) == rank]


class Stage(Protocol):
    """A run of a model's layers, on the rank that has their weights."""

    @property
    def needs_batch(self) -> bool:
        """Whether it reads the micro-batch. A rank with no such stage leaves its data unread."""

    def forward(self, batch: Any, received: Tensors) -> Any:
        """Return the `Tensors` for the next stage. The last stage returns the model's output.

        `batch` is what the data iterator gave, on the device. The first stage receives nothing.
        A received tensor requires a gradient if it did where it was sent from, so frozen stages
        need no special care. Several micro-batches may be waiting for their backward at once.
        """


class TiedWeight(NamedTuple):
    """A parameter that the stages of several ranks use. The specs give it to its owner alone.

    For the length of a batch, the runtime puts a copy of the owner's box in its place in every
    module of the borrowers, and then adds that copy's gradient to the owner's. So the norm, the
    optimizer and checkpoints see it once, and a tensor-parallel rank borrows only its own box.
    """

    parameter: nn.Parameter
    owner: int
    borrowers: tuple[int, ...]
    """Like the owner, these are ranks of the `pp` axis."""


class StagedModel(Protocol):
    """This rank's part of a pipeline."""

    @property
    def placement(self) -> Placement: ...

    @property
    def stages(self) -> Mapping[int, Stage]:
        """This rank's own, by their numbers."""

    @property
    def layers(self) -> Sequence[nn.Module]:
        """The modules that this rank's stages call, each of which may be compiled by itself."""

    @property
    def tied_weights(self) -> Sequence[TiedWeight]:
        """The same list on every rank, in the same order."""

    def loss(self, output: Any, batch: Any) -> torch.Tensor:
        """The micro-batch's mean loss, from what the last stage returned."""

    def finish_batch(self) -> None:
        """Every rank calls it after each batch that succeeded, in training or in evaluation."""

    def measure_split(self, run_batch: Callable[[], object]) -> list[str]:
        """Time the layers during that call, and give the best `pipeline.split`. Collective."""
