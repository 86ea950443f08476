"""A rule is one way to update this rank's shards, and to keep their optimizer state."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from anyzero.optim.grad_stats import GradStats
from anyzero.optim.kinds import is_made_for_placeholder
from anyzero.optim.shards import FlatShard, ParamShard
from anyzero.zero.offload.arrays import Array
from anyzero.zero.params.flat import Flat
from anyzero.zero.params.local_slice import LocalSlice


class Rule(ABC):
    """One way to step an optimizer on this rank's shards, and to keep its state for them."""

    def __init__(self, optimizer: Optimizer, shards: Sequence[FlatShard]) -> None:
        self._optimizer, self._shards = optimizer, shards

    @abstractmethod
    def step(self, stats: GradStats) -> None:
        """Update the masters and the shards, unless `stats` says to skip. Collective."""

    @abstractmethod
    def keys_of(self, param: ParamShard) -> dict[str, bool]:
        """The keys that a step leaves in the state, each with whether it is parameter-shaped."""

    @abstractmethod
    def state_of(self, param: ParamShard) -> dict[str, Any]: ...

    @abstractmethod
    def replace_state(
        self, param: ParamShard, shaped: Mapping[str, torch.dtype], plain: Mapping[str, Any]
    ) -> dict[str, LocalSlice]: ...

    @abstractmethod
    def state_tensors(self) -> list[Array]: ...

    def views_of_master(self, flat: Flat) -> list[torch.Tensor]:
        """The views of the flat's master that the rule keeps. They must move when it does."""
        return []

    def is_shaped(self, param: ParamShard, key: str, value: Any, shape: torch.Size) -> bool:
        """Whether a value has one element for each of a tensor's. A count can look as if it had."""
        fits = isinstance(value, torch.Tensor) and value.shape == shape
        return fits and (shape.numel() > 1 or self.keys_of(param).get(key, key != "step"))

    def adopt_state(self, param: ParamShard) -> None:
        """Take over the state that the optimizer already has for the whole parameter."""
        state = self._optimizer.state.pop(param.parameter, {})
        state = {key: value for key, value in state.items() if value is not None}
        if not state or is_made_for_placeholder(state):
            return
        shape = param.segment.shape
        shaped = {k: v for k, v in state.items() if self.is_shaped(param, k, v, shape)}
        plain = {key: value for key, value in state.items() if key not in shaped}
        dtypes = {key: value.dtype for key, value in shaped.items()}
        for key, local in self.replace_state(param, dtypes, plain).items():
            local.write_share_of(shaped[key])
