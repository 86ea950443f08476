"""What the engine tells of its progress."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from anyzero.zero.sharded_model import ShardedModel


@dataclass(frozen=True)
class StepReport:
    steps: int
    samples: int
    skipped_steps: int
    learning_rates: list[float]
    norm: float
    loss_scale: float


class Watcher:
    def __init__(self, module: nn.Module, sharded: ShardedModel) -> None:
        self._module, self._sharded = module, sharded

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Around each forward, backward and step."""
        yield

    def note_loss(self, loss: torch.Tensor) -> None:
        """One micro-batch's loss, unscaled."""

    def note_step(self, report: StepReport) -> None:
        """After each update, applied or skipped."""

    def close(self) -> None:
        """The engine is being destroyed."""
