"""The optimizer that `initialize` returns."""

from collections.abc import Callable
from typing import Any, NoReturn
from weakref import WeakSet, WeakValueDictionary

import torch
from torch.optim import Optimizer

from anyzero.errors import AnyzeroError, CommunicationError, ConfigError
from anyzero.optim.grad_stats import GradStats, Outcome
from anyzero.optim.kinds import is_known
from anyzero.optim.loss_scaler import LossScaler
from anyzero.optim.rules.choice import choose_rule
from anyzero.optim.rules.kernels import Kernels
from anyzero.optim.shards import shards_of
from anyzero.optim.state_methods import StateMethods
from anyzero.zero.model import ShardedModel
from anyzero.zero.params.local_slice import LocalSlice
from anyzero.zero.redirects import redirect_zero_grad, refuse_direct_steps

_by_model = WeakValueDictionary[int, "ShardedOptimizer"]()
_spent = WeakSet[Optimizer]()


class ShardedOptimizer(StateMethods):
    """Steps on this rank's shards with the settings of a torch optimizer, whose groups it shares.

    A scheduler may therefore be attached to either of the two.
    """

    def __init__(self, optimizer: Optimizer, model: ShardedModel, kernels: Kernels) -> None:
        super().__init__([{"params": []}], optimizer.defaults)
        self.optimizer = optimizer
        self.param_groups, self.state = optimizer.param_groups, optimizer.state
        self.last_outcome: Outcome | None = None
        self._model, self._norm_op = model, kernels.norm
        self._scaler = LossScaler(model.policy.config, model.transport.device)
        self._shards = shards_of(model.reducer.gradients, optimizer)
        self._pieces = {piece.parameter: piece for shard in self._shards for piece in shard.pieces}
        self._rule = choose_rule(optimizer, self._shards, model, kernels)
        for piece in self._pieces.values():
            self._rule.adopt_state(piece)
        if not is_known(optimizer) and not model.policy.shards_optimizer:
            self._take_rank_zeros_state()
        redirect_zero_grad(optimizer)
        refuse_direct_steps(optimizer)
        self._members = self._membership()
        self._frozen = [p for g in self.param_groups for p in g["params"] if not p.requires_grad]
        _by_model[model.serial_number] = self

    @property
    def loss_scale(self) -> float:
        """What the engine multiplies the loss by, and the step divides out: 1 outside fp16."""
        return self._scaler.scale

    @property
    def overflow(self) -> bool:
        """Whether the last step was skipped, because a gradient was infinite or NaN."""
        return self.last_outcome is not None and self.last_outcome.skipped

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        """Unscale, clip and apply the accumulated gradients, and clear them. Collective."""
        if closure is not None or self._rule is None:
            raise AnyzeroError("This optimizer takes no closure, and needs its engine undestroyed.")
        self._refuse_changed_parameters()
        transport, max_norm = self._model.transport, self._model.policy.config.gradient_clipping
        with self._model.stepping():
            verdict = GradStats(self._shards, self._norm_op, transport, max_norm, self.loss_scale)
            self._rule.step(verdict)
            culprit = verdict.worst_parameter() if verdict.outcome.skipped else None
        transport.accelerator.mark_step()
        if verdict.outcome.diverged:
            raise CommunicationError(
                "The ranks' gradients do not belong together, so this step was not applied. Every "
                "rank must call zero_grad at the same points and, with ranks_may_diverge off, "
                "run the same modules in the same order."
            )
        self.last_outcome = verdict.outcome
        if culprit is not None:
            self._scaler.note_overflow(culprit)
        elif verdict.outcome.applied:
            self._scaler.update(overflow=False)
            if self.optimizer not in _spent and self.state_tensors():
                _spent.add(self.optimizer)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._model.reducer.zero_grad()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "optimizer"):
            _refuse_new_parameters()
        super().add_param_group(param_group)

    def release(self) -> None:
        self._rule, self._shards, self._pieces = None, [], {}
        self.state.clear()

    def _take_rank_zeros_state(self) -> None:
        """It may have been made from this rank's weights, which rank 0's have since replaced."""
        transport = self._model.transport
        values = (value for p in self._pieces for value in self.state_of(p).values())
        tensors = [value.read() for value in values if isinstance(value, LocalSlice)]
        sizes = [tensor.nbytes for tensor in tensors]
        if any(theirs != sizes for theirs in transport.exchange(sizes)):
            raise ConfigError("The ranks' optimizers have different state. Load it on every rank.")
        for tensor in tensors:
            transport.broadcast("optimizer state", tensor, source=0)

    def _membership(self) -> list[int]:
        return [len(group["params"]) for group in self.optimizer.param_groups]

    def _refuse_changed_parameters(self) -> None:
        unfrozen = any(parameter.requires_grad for parameter in self._frozen)
        if unfrozen or self._membership() != self._members:
            _refuse_new_parameters()


def has_lost_its_state(optimizer: Optimizer) -> bool:
    """Whether an engine has stepped with it, and so has its state, in shards."""
    return optimizer in _spent


def optimizer_of(model: ShardedModel) -> ShardedOptimizer | None:
    return _by_model.get(model.serial_number)


def _refuse_new_parameters() -> NoReturn:
    raise AnyzeroError(
        "Parameters cannot be added to the optimizer or unfrozen after initialize. "
        "Make the change, and call initialize again with a new optimizer."
    )
