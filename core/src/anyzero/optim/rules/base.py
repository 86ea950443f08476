"""A rule is one way to update this rank's shards, and to keep their optimizer state."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from anyzero.optim.grad_stats import GradStats
from anyzero.optim.kinds import is_made_for_placeholder
from anyzero.optim.packing import is_wrapper_tensor
from anyzero.optim.shards import FlatShard, ParamShard, are_whole
from anyzero.zero.offload.arrays import Array
from anyzero.zero.params.flat import Flat
from anyzero.zero.params.local_slice import LocalSlice


class Rule(ABC):
    """One way to step an optimizer on this rank's shards, and to keep its state for them."""

    def __init__(self, optimizer: Optimizer, shards: Sequence[FlatShard]) -> None:
        self._optimizer, self._shards = optimizer, shards
        self._params = [param for shard in shards for param in shard.params]
        self.store: dict[Any, Any] = optimizer.state
        """The dict that the optimizer made for its state."""
        self.stand_ins: list[torch.Tensor] = []
        """If the optimizer's own step is run, the tensor that it is given for each parameter."""
        self.is_replicated = are_whole(shards)
        """Whether every rank keeps all of the state."""
        self.keeps_unsplit_state = False
        """Whether one rank of the job keeps a split parameter's state, for all of its boxes."""
        self.needs_outcome = True
        """Whether the host must know the outcome to make the step. It is alike on every rank."""
        self.applied_steps = 0
        """How many steps came before this one and were not skipped. It seeds random rounding."""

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

    @abstractmethod
    def entries(self, param: ParamShard) -> dict[str, Any]:
        """As `state_of`, but as torch keeps them, and with the same keys on every rank."""

    @abstractmethod
    def set_entry(self, param: ParamShard, key: str, value: Any) -> None:
        """Of a tensor that has the parameter's shape, it keeps this rank's share."""

    @abstractmethod
    def drop_entry(self, param: ParamShard, key: str) -> None: ...

    def measure_unreduced(self) -> torch.Tensor | None:
        """The sum of squares of the gradients that were left for it to reduce. Collective."""
        return None

    def own_state(self) -> dict[str, Any]:
        """A copy, for a checkpoint, of the weights and state in which this rank is apart."""
        return {}

    def load_own_state(self, saved: Mapping[str, Any]) -> None:  # noqa: B027 - most have none
        """Put that back, once the weights and state that the ranks share have been loaded."""

    def shape_of_state(self, param: ParamShard) -> torch.Size:
        """That of the tensor that the state belongs to: the rank's box, or the unsplit one."""
        return param.segment.shape

    def span_of(self, param: ParamShard) -> slice:
        """The positions in that tensor, flattened, for which this rank keeps state."""
        return param.in_parameter

    def assemble(self, param: ParamShard, local: LocalSlice) -> torch.Tensor:
        """A whole tensor of state, from every rank's slice. Collective."""
        return param.flat.assemble(local)

    def views_of_master(self, flat: Flat) -> list[torch.Tensor]:
        """The views of the flat's master that the rule keeps. They must move when it does."""
        return []

    def is_shaped(self, param: ParamShard, key: str, value: Any, shape: torch.Size) -> bool:
        """Whether a value has one element for each of a tensor's. A count can look as if it had."""
        fits = isinstance(value, torch.Tensor) and value.shape == shape
        fits = fits and not is_wrapper_tensor(value)
        return fits and (shape.numel() != 1 or self.keys_of(param).get(key, key != "step"))

    def adopt_state(self, param: ParamShard) -> None:
        """Take over the state that the optimizer already has for the whole parameter."""
        state = self.store.pop(param.parameter, {})
        state = {key: value for key, value in state.items() if value is not None}
        if not state or is_made_for_placeholder(state):
            return
        shape = self.shape_of_state(param)
        shaped = {k: v for k, v in state.items() if self.is_shaped(param, k, v, shape)}
        plain = {key: value for key, value in state.items() if key not in shaped}
        dtypes = {key: value.dtype for key, value in shaped.items()}
        for key, local in self.replace_state(param, dtypes, plain).items():
            local.write_share_of(shaped[key])
