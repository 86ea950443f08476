"""The sharded optimizer's state and settings, in a form that does not depend on its rule."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from anyzero.errors import CheckpointError
from anyzero.optim import settings
from anyzero.optim.groups import Pairing
from anyzero.optim.kinds import family_of, is_known
from anyzero.optim.loss_scaler import LossScaler
from anyzero.optim.rules.base import Rule
from anyzero.optim.shards import Piece
from anyzero.zero.model import ShardedModel
from anyzero.zero.offload.store import Store
from anyzero.zero.params.flat import Flat
from anyzero.zero.params.local_slice import LocalSlice


class StateMethods(Optimizer):
    """None of these is collective."""

    optimizer: Optimizer
    _model: ShardedModel
    _rule: Rule | None
    _pieces: dict[torch.Tensor, Piece]
    _scaler: LossScaler

    def state_of(self, parameter: torch.Tensor) -> dict[str, Any]:
        """A `LocalSlice` for each tensor shaped like the parameter, and other values as they are.

        It is empty before the parameter's first step, and may be on a rank that holds none of it.
        """
        piece = self._pieces.get(parameter)
        return self._rule.state_of(piece) if piece and self._rule else {}

    def check_state(self, parameter: torch.Tensor, keys: Collection[str]) -> None:
        """Raise if state with these keys is another optimizer's."""
        if not keys or not self._rule or not (piece := self._pieces.get(parameter)):
            return
        given, expected = set(keys) - {"step"}, set(self._rule.keys_of(piece)) - {"step"}
        # A stranger's keys may vary with a tensor's size or age, so any in common will do.
        may_fit = not is_known(self.optimizer) and (given & expected or not expected)
        if given != expected and not may_fit:
            raise CheckpointError(
                f"The optimizer state of {piece.segment.name} has {sorted(given)}, but this "
                f"{type(self.optimizer).__name__} keeps {sorted(expected)}. {settings.ADVICE}"
            )

    @torch.no_grad()
    def prepare_state(
        self, parameter: torch.Tensor, shaped: Mapping[str, torch.dtype], plain: Mapping[str, Any]
    ) -> dict[str, LocalSlice]:
        """Replace the parameter's state, and return a `LocalSlice` to write for each of `shaped`.

        Empty arguments reset it. A parameter that is not trained has no state, and gets none.
        """
        self.check_state(parameter, [*shaped, *plain])
        piece, plain = self._pieces.get(parameter), {k: self._placed(v) for k, v in plain.items()}
        return self._rule.replace_state(piece, shaped, plain) if piece and self._rule else {}

    def settings(self) -> dict[str, Any]:
        """A copy of all that belongs to no one parameter."""
        return {
            "family": family_of(self.optimizer),
            "param_groups": [settings.of_group(group) for group in self.param_groups],
            "shared_state": copy.deepcopy(self._shared_state()),
            "loss_scaler": self._scaler.state(),
        }

    def members(self, names: Mapping[torch.Tensor, str]) -> list[list[str]]:
        """For each group, the names of those of its parameters that train and have one."""
        named = self._pieces.keys() & names.keys()
        return [[names[p] for p in group["params"] if p in named] for group in self.param_groups]

    def fit_settings(self, saved: Mapping[str, Any], pairing: Pairing) -> dict[str, Any]:
        """The saved settings in the order of our groups. It raises if they are another's."""
        pairing.require_same_groups()
        own = [settings.of_group(group) for group in self.param_groups]
        fitted = {**saved, "param_groups": pairing.arrange(saved["param_groups"], own)}
        self._check_settings(fitted)
        return fitted

    def load_settings(self, saved: Mapping[str, Any]) -> None:
        self._check_settings(saved)
        for group, values in zip(self.param_groups, saved["param_groups"], strict=True):
            settings.load_group(group, values)
        for key in self._shared_state():
            del self.state[key]
        for key, value in copy.deepcopy(saved.get("shared_state", {})).items():
            self.state[key] = self._placed(value)
        self._scaler.load(saved.get("loss_scaler"))

    def state_dict(self) -> dict[str, Any]:
        """The settings and this rank's share of the state. As in torch, tensors are not copies."""
        state = {}
        for parameter, piece in self._pieces.items():
            if values := self.state_of(parameter):
                shaped = {k: v.read() for k, v in values.items() if isinstance(v, LocalSlice)}
                plain = {key: value for key, value in values.items() if key not in shaped}
                state[piece.segment.name] = {"shaped": shaped, "plain": plain}
        about = {"layout": self._layout(), "members": self._own_members()}
        return {**about, "state": state, **self.settings()}

    @torch.inference_mode(False)
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("layout") != self._layout():
            raise CheckpointError(
                "This is not the state of this rank's shards: it is from another rank, stage, "
                "number of ranks or model, or from a torch optimizer. Use engine.save_checkpoint "
                "and engine.load_checkpoint, or load a torch optimizer's state before initialize."
            )
        nothing: dict[str, Any] = {"shaped": {}, "plain": {}}
        saved = {
            p: state_dict["state"].get(x.segment.name, nothing) for p, x in self._pieces.items()
        }
        for parameter, state in saved.items():
            self.check_state(parameter, [*state["shaped"], *state["plain"]])
        pairing = Pairing(state_dict["members"], self._own_members())
        self.load_settings(self.fit_settings(state_dict, pairing))
        for parameter, state in saved.items():
            # They may be views of the very state that is being replaced.
            shaped = {key: values.clone() for key, values in state["shaped"].items()}
            dtypes = {key: values.dtype for key, values in shaped.items()}
            for key, holding in self.prepare_state(parameter, dtypes, state["plain"]).items():
                holding.write(holding.span.start, shaped[key])

    def state_tensors(self) -> list[Store]:
        return self._rule.state_tensors() if self._rule else []

    def views_of_master(self, flat: Flat) -> list[torch.Tensor]:
        return self._rule.views_of_master(flat) if self._rule else []

    def _check_settings(self, saved: Mapping[str, Any]) -> None:
        settings.check(saved, self.param_groups, family_of(self.optimizer))

    def _shared_state(self) -> dict[Any, Any]:
        """What the optimizer keeps under other keys than parameters, such as a count of steps."""
        return {k: v for k, v in self.state.items() if not isinstance(k, torch.Tensor)}

    def _placed(self, value: Any) -> Any:
        is_array = isinstance(value, torch.Tensor) and value.dim()
        return value.to(self._model.transport.device) if is_array else value

    def _own_members(self) -> list[list[str]]:
        return self.members({p: piece.segment.name for p, piece in self._pieces.items()})

    def _layout(self) -> dict[str, str]:
        return {
            p.segment.name: f"{p.in_parameter.start}:{p.in_parameter.stop} of {[*p.segment.shape]}"
            for p in self._pieces.values()
        }
