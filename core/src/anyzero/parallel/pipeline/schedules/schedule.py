"""What a schedule is: for each rank, a list of actions."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from anyzero.parallel.pipeline.stage import Placement


class Kind(Enum):
    """What a stage can do with a micro-batch."""

    FORWARD = "F"
    BACKWARD = "B"
    """It gives the gradients of the stage's inputs, and those of its weights unless they wait."""
    WEIGHTS = "W"
    """It gives the weights' gradients that have waited. No other stage needs them."""


class Action(NamedTuple):
    """One stage's work on one micro-batch."""

    kind: Kind
    stage: int
    micro_batch: int

    def __str__(self) -> str:
        name = "weight gradients" if self.kind is Kind.WEIGHTS else self.kind.name.lower()
        return f"the {name} of stage {self.stage} for micro-batch {self.micro_batch}"


@dataclass(frozen=True)
class Schedule:
    """The order in which each rank of a pipeline does its actions."""

    placement: Placement
    actions: tuple[tuple[Action, ...], ...]
    """By rank."""

    @property
    def kinds(self) -> set[Kind]:
        return {action.kind for action in self.actions[0]}

    def only(self, kinds: Collection[Kind]) -> "Schedule":
        actions = (tuple(action for action in own if action.kind in kinds) for own in self.actions)
        return Schedule(self.placement, tuple(actions))

    def source_of(self, action: Action) -> Action | None:
        """The action of a neighbouring stage whose tensors this one takes."""
        return self._neighbour(action, -1)

    def destination_of(self, action: Action) -> Action | None:
        """The action of a neighbouring stage that takes this one's tensors."""
        return self._neighbour(action, 1)

    def most_live(self, rank: int) -> int:
        """The most forwards whose activations the rank has at once."""
        last = Kind.WEIGHTS if Kind.WEIGHTS in self.kinds else Kind.BACKWARD
        live = most = 0
        for action in self.actions[rank]:
            live += (action.kind is Kind.FORWARD) - (action.kind is last)
            most = max(most, live)
        return most

    def _neighbour(self, action: Action, step: int) -> Action | None:
        stage = action.stage + (step if action.kind is Kind.FORWARD else -step)
        if action.kind is Kind.WEIGHTS or not 0 <= stage < self.placement.stages:
            return None
        return action._replace(stage=stage)
