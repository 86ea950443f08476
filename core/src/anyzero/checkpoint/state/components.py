"""The parts of a run that a checkpoint asks for their state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn

from anyzero.optim.optimizer import ShardedOptimizer
from anyzero.zero.reduce.accumulation import AccumulationState


@dataclass
class TrainState:
    """How far training has come: the counters, and the place in an accumulation."""

    accumulation: AccumulationState
    global_steps: int = 0
    global_samples: int = 0
    skipped_steps: int = 0

    def count_step(self, samples: int, is_skipped: bool) -> None:
        self.global_steps += 1
        self.global_samples += samples
        self.skipped_steps += is_skipped

    def state_dict(self) -> dict[str, int]:
        return {
            "global_steps": self.global_steps,
            "global_samples": self.global_samples,
            "skipped_steps": self.skipped_steps,
            "micro_steps": self.accumulation.micro_steps,
        }

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Gradients are not saved, so the next micro-batch begins an accumulation."""
        self.global_steps = state["global_steps"]
        self.global_samples = state["global_samples"]
        self.skipped_steps = state["skipped_steps"]
        self.accumulation.micro_steps = state["micro_steps"]
        self.restart_accumulation()

    def restart_accumulation(self) -> None:
        self.accumulation.restart()


class DataState(Protocol):
    """The place in the data, and its schedules. The state is small."""

    def state_dict(self) -> dict[str, Any]: ...

    def check_state(self, state: dict[str, Any] | None) -> None:
        """Raise unless it can be loaded. It is `None` if the checkpoint has none."""

    def load_state_dict(self, state: dict[str, Any], own: dict[str, Any] | None) -> None:
        """`state` is rank 0's, and `own` is that of the saved rank that is most like this one."""


@dataclass(frozen=True)
class Components:
    """The objects whose state one call saves or loads.

    They are handed over for each call, because a script may replace any of them between two.
    """

    module: nn.Module
    optimizer: ShardedOptimizer | None
    lr_scheduler: Any
    train_state: TrainState
    data: DataState | None = None
