"""The optimizer that `initialize` returns."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from anyzero.errors import AnyzeroError, warn
from anyzero.optim.fused_adam import FusedAdam
from anyzero.optim.kernels import Kernels
from anyzero.optim.shards import shards_of
from anyzero.optim.torch_rule import TorchRule
from anyzero.optim.verdict import Outcome, Verdict
from anyzero.zero.redirects import redirect_zero_grad, refuse_direct_steps
from anyzero.zero.sharded_model import ShardedModel


class ShardedOptimizer(Optimizer):
    """Steps on this rank's shards with the settings of a torch optimizer, whose groups it shares.

    A scheduler may therefore be attached to either of the two.
    """

    def __init__(self, optimizer: Optimizer, model: ShardedModel, kernels: Kernels) -> None:
        super().__init__([{"params": []}], optimizer.defaults)
        self.optimizer = optimizer
        self.param_groups, self.state = optimizer.param_groups, optimizer.state
        self.last_outcome: Outcome | None = None
        self._model, self._norm_op = model, kernels.norm
        self._shards = shards_of(model.reducer.gradients, optimizer)
        self._rule: FusedAdam | TorchRule | None = (
            FusedAdam(optimizer, self._shards, kernels.adam)
            if FusedAdam.can_replace(optimizer, self._shards)
            else TorchRule(optimizer, self._shards)
        )
        redirect_zero_grad(optimizer)
        refuse_direct_steps(optimizer)
        self._members = self._membership()
        self._frozen = [p for g in self.param_groups for p in g["params"] if not p.requires_grad]

    @property
    def overflow(self) -> bool:
        """Whether the last step was skipped, because a gradient was infinite or NaN."""
        return self.last_outcome is not None and self.last_outcome.skipped

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        """Clip and apply the gradients that have accumulated, and clear them. Collective."""
        if closure is not None or self._rule is None:
            raise AnyzeroError("This optimizer takes no closure, and needs its engine undestroyed.")
        self._refuse_changed_parameters()
        model = self._model
        model.gatherer.release_all()
        model.reducer.at_boundary = True
        model.reducer.finish_backward()
        flats = [shard.gradient.flat for shard in self._shards]
        for flat in flats:
            flat.prepare_for_step()
        max_norm = model.policy.config.gradient_clipping
        verdict = Verdict(self._shards, self._norm_op, model.transport, max_norm)
        try:
            self._rule.step(verdict)
        finally:
            model.reducer.clear()
        for flat in flats:
            flat.publish()
        for flat in flats:
            flat.await_arrival()
        model.transport.accelerator.mark_step()
        self.last_outcome = verdict.outcome
        if self.overflow:
            warn(
                "A gradient was infinite or NaN, so the step was skipped. See engine.skipped_steps."
            )

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._model.reducer.zero_grad()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "optimizer"):
            _refuse_new_parameters()
        super().add_param_group(param_group)

    def state_dict(self) -> NoReturn:
        raise NotImplementedError("Saving a sharded optimizer's state is not built yet.")

    def load_state_dict(self, state_dict: dict[str, Any]) -> NoReturn:
        raise NotImplementedError("Load the state into the torch optimizer before initialize.")

    def state_tensors(self) -> list[torch.Tensor]:
        return self._rule.state_tensors() if self._rule else []

    def release(self) -> None:
        self._rule, self._shards = None, []
        self.state.clear()

    def _membership(self) -> list[int]:
        return [len(group["params"]) for group in self.optimizer.param_groups]

    def _refuse_changed_parameters(self) -> None:
        unfrozen = any(parameter.requires_grad for parameter in self._frozen)
        if unfrozen or self._membership() != self._members:
            _refuse_new_parameters()


def _refuse_new_parameters() -> NoReturn:
    raise AnyzeroError(
        "Parameters cannot be added to the optimizer or unfrozen after initialize. "
        "Make the change, and call initialize again with a new optimizer."
    )
