"""A rule is one way to update this rank's pieces, and to keep their optimizer state."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from anyzero.optim.grad_stats import GradStats
from anyzero.optim.shards import Piece, Shard
from anyzero.zero.offload.store import Store
from anyzero.zero.params.flat import Flat
from anyzero.zero.params.local_slice import LocalSlice


class Rule(ABC):
    def __init__(self, optimizer: Optimizer, shards: Sequence[Shard]) -> None:
        self._optimizer, self._shards = optimizer, shards

    @abstractmethod
    def step(self, verdict: GradStats) -> None:
        """Update the masters and the shards, unless the verdict is to skip. Collective."""

    @abstractmethod
    def keys_of(self, piece: Piece) -> dict[str, bool]:
        """The keys that a step leaves in the state, each with whether it is parameter-shaped."""

    @abstractmethod
    def state_of(self, piece: Piece) -> dict[str, Any]: ...

    @abstractmethod
    def replace_state(
        self, piece: Piece, shaped: Mapping[str, torch.dtype], plain: Mapping[str, Any]
    ) -> dict[str, LocalSlice]: ...

    @abstractmethod
    def state_tensors(self) -> list[Store]: ...

    def views_of_master(self, flat: Flat) -> list[torch.Tensor]:
        """Those that the rule keeps, which must move when the master does."""
        return []

    def is_shaped(self, piece: Piece, key: str, value: Any, shape: torch.Size) -> bool:
        """Whether a value has one element for each of a tensor's. A count can look as if it had."""
        fits = isinstance(value, torch.Tensor) and value.shape == shape
        return fits and (shape.numel() > 1 or self.keys_of(piece).get(key, key != "step"))

    def adopt_state(self, piece: Piece) -> None:
        """Take over the state that the optimizer already has for the whole parameter."""
        state = self._optimizer.state.pop(piece.parameter, {})
        state = {key: value for key, value in state.items() if value is not None}
        if not state or is_made_for_placeholder(state):
            return
        shape = piece.segment.shape
        shaped = {k: v for k, v in state.items() if self.is_shaped(piece, k, v, shape)}
        plain = {key: value for key, value in state.items() if key not in shaped}
        dtypes = {key: value.dtype for key, value in shaped.items()}
        for key, holding in self.replace_state(piece, dtypes, plain).items():
            holding.write_share_of(shaped[key])


def is_made_for_placeholder(state: Mapping[str, Any]) -> bool:
    """Under `zero.Init`, an optimizer that makes its state at once sizes it from empty tensors."""
    return any(isinstance(value, torch.Tensor) and not value.numel() for value in state.values())
