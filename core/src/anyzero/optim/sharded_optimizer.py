"""The optimizer that `initialize` returns."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from anyzero.errors import AnyzeroError, CheckpointError, warn
from anyzero.optim import settings
from anyzero.optim.fused_adam import FusedAdam
from anyzero.optim.kernels import Kernels
from anyzero.optim.shards import Piece, shards_of
from anyzero.optim.torch_rule import TorchRule, is_shaped
from anyzero.optim.verdict import Outcome, Verdict
from anyzero.zero.holding import Holding
from anyzero.zero.redirects import redirect_zero_grad, refuse_direct_steps
from anyzero.zero.sharded_model import ShardedModel

_OTHER_OPTIMIZER = "Use the optimizer that saved it, or pass load_optimizer_states=False."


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
        self._pieces = {p.parameter: p for shard in self._shards for p in shard.pieces}
        for piece in self._pieces.values():
            self._adopt_state(piece)
        redirect_zero_grad(optimizer)
        refuse_direct_steps(optimizer)
        self._members = self._membership()
        self._frozen = [p for g in self.param_groups for p in g["params"] if not p.requires_grad]

    @property
    def loss_scale(self) -> float:
        return 1.0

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

    def state_of(self, parameter: torch.Tensor) -> dict[str, Any]:
        """A `Holding` for each tensor shaped like the parameter, and the other values as they are.

        It is empty before the parameter's first step. It may also be on a rank that holds none of it.
        """
        piece = self._pieces.get(parameter)
        return self._rule.state_of(piece) if piece and self._rule else {}

    def check_state(self, parameter: torch.Tensor, keys: Collection[str]) -> None:
        """Raise if state with these keys is another optimizer's."""
        if not keys or not self._rule or not (piece := self._pieces.get(parameter)):
            return
        expected = self._rule.keys_of(piece)
        if expected is not None and {*keys, "step"} != {*expected, "step"}:
            raise CheckpointError(
                f"The optimizer state of {piece.segment.name} has {sorted(keys)}, but "
                f"{type(self.optimizer).__name__} keeps {sorted(expected)}. {_OTHER_OPTIMIZER}"
            )

    @torch.no_grad()
    def prepare_state(
        self, parameter: torch.Tensor, shaped: Mapping[str, torch.dtype], plain: Mapping[str, Any]
    ) -> dict[str, Holding]:
        """Replace the parameter's state, and return a `Holding` to write for each of `shaped`.

        Empty arguments reset it. A parameter that is not trained has no state, and gets none.
        """
        self.check_state(parameter, [*shaped, *plain])
        if not self._rule or not (piece := self._pieces.get(parameter)):
            return {}
        self._rule.replace_state(piece, shaped, plain)
        state = self._rule.state_of(piece)
        return {key: state[key] for key in shaped}

    def settings(self) -> dict[str, Any]:
        """The groups' hyper-parameters and the loss scaler's state, as plain data."""
        return {
            "param_groups": [settings.of_group(group) for group in self.param_groups],
            "loss_scaler": None,
        }

    def check_settings(self, saved: Mapping[str, Any]) -> None:
        settings.check_groups(self.optimizer, saved["param_groups"])

    def load_settings(self, saved: Mapping[str, Any]) -> None:
        self.check_settings(saved)
        for group, values in zip(self.param_groups, saved["param_groups"], strict=True):
            settings.load_group(group, values)

    def _adopt_state(self, piece: Piece) -> None:
        """An optimizer that has stepped or been loaded has state for whole parameters."""
        state = self.optimizer.state.pop(piece.parameter, {})
        keys = (self._rule.keys_of(piece) if self._rule and state else None) or {}
        shaped = {k: v for k, v in state.items() if is_shaped(k, v, piece.segment.shape, keys)}
        plain = {key: value for key, value in state.items() if key not in shaped}
        if state and (plain.get("step") != 0 or isinstance(self._rule, TorchRule)):
            dtypes = {key: value.dtype for key, value in shaped.items()}
            for key, holding in self.prepare_state(piece.parameter, dtypes, plain).items():
                holding.write(holding.span.start, shaped[key].reshape(-1)[holding.span])

    def state_dict(self) -> NoReturn:
        raise NotImplementedError("Saving a sharded optimizer's state is not built yet.")

    def load_state_dict(self, state_dict: dict[str, Any]) -> NoReturn:
        raise NotImplementedError("Load the state into the torch optimizer before initialize.")

    def state_tensors(self) -> list[torch.Tensor]:
        return self._rule.state_tensors() if self._rule else []

    def release(self) -> None:
        self._rule, self._shards, self._pieces = None, [], {}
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
