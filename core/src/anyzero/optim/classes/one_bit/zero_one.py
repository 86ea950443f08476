"""0/1 Adam: 1-bit Adam, with local steps in which nothing is sent."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch

from anyzero.optim.classes.base import Group, exact
from anyzero.optim.classes.one_bit.base import (
    Groups,
    OneBitOptimizer,
    apply_decay,
    defaults_of,
    is_apart,
    masked,
    require_counts,
)

_CHECKSUM_MODULUS = 16_777_213  # the largest prime that fp32 holds exactly


class ZeroOneAdam(OneBitOptimizer):
    """AdamW whose exact steps grow ever rarer. After the last, ranks meet ever more rarely too.

    Between two meetings each rank takes *local* steps, so the ranks' weights are *apart*. At a
    meeting they average how far they have moved, and all go that far from the same start.
    """

    _SHAPED = (*OneBitOptimizer._SHAPED, "common_weights")
    _SCALARS: ClassVar[dict[str, float]] = {"checksum": 0.0}
    _NUMBERS: ClassVar[dict[str, float]] = {
        **OneBitOptimizer._NUMBERS,
        "local_steps": 0,
        "local_rates": 0.0,
    }

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = False,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        var_freeze_step: int = 100_000,
        var_update_scaler: int = 16,
        local_step_scaler: int = 32_678,
        local_step_clipper: int = 16,
    ) -> None:
        require_counts(
            var_freeze_step=var_freeze_step,
            var_update_scaler=var_update_scaler,
            local_step_scaler=local_step_scaler,
            local_step_clipper=local_step_clipper,
        )
        self.var_freeze_step, self.var_update_scaler = var_freeze_step, var_update_scaler
        self.local_step_scaler, self.local_step_clipper = local_step_scaler, local_step_clipper
        defaults = defaults_of(lr, bias_correction, betas, eps, eps_inside_sqrt, weight_decay)
        super().__init__(params, defaults)

    def _exact_steps_by(self, step: int) -> int:
        """They fall on the multiples of an interval, which doubles after `var_update_scaler`."""
        step, count, last, interval = min(step, self.var_freeze_step), 0, 0, 1
        while (more := step // interval - last // interval) >= self.var_update_scaler:
            count += self.var_update_scaler
            last = (last // interval + self.var_update_scaler) * interval
            interval *= 2
        return count + more

    def _steps_between_meetings(self, step: int) -> int:
        doublings = max(0, step - self.var_freeze_step - 1) // self.local_step_scaler
        interval: int = min(2 ** min(doublings, 62), self.local_step_clipper)
        return interval if self._ranks.size > 1 else 1

    def _update(self) -> None:
        self._average_edited_weights()
        super()._update()

    def _take_frozen_steps(self, groups: Groups, step: int) -> None:
        interval = self._steps_between_meetings(step)
        local = {p: g for p, g in groups.items() if interval > 1 or is_apart(self.state[p])}
        super()._take_frozen_steps({p: g for p, g in groups.items() if p not in local}, step)
        for parameter, group in local.items():
            self._take_local_step(parameter, group)
        if step % interval == 0:
            self._meet(self._apart())

    def _apart(self) -> dict[torch.Tensor, Group]:
        return {p: g for p, g in self._members().items() if is_apart(self.state.get(p, {}))}

    def _take_local_step(self, parameter: torch.Tensor, group: Group) -> None:
        state, root = self.state[parameter], self._root(parameter, group)
        if not is_apart(state):
            state["common_weights"].copy_(parameter)
        self._end_frozen_step(parameter, group, self._own_direction(parameter, group, root), root)
        # Decay is alike on every rank, so it need not travel.
        apply_decay(state["common_weights"], group)
        state["local_steps"] += 1
        state["local_rates"] += self._rate(parameter, group)
        state["checksum"].copy_(_checksum_of(parameter))

    def _meet(self, groups: Groups) -> None:
        """The mean direction of the local steps moves the weights, and becomes the momentum."""

        def own_direction(parameter: torch.Tensor) -> torch.Tensor:
            state = self.state[parameter]
            if state["local_rates"]:
                return torch.sub(state["common_weights"], parameter).div_(state["local_rates"])
            return torch.div(state["exp_avg"], self._root(parameter, groups[parameter]))

        for parameter, mean in self._ranks.average_signs(groups, own_direction):
            state, group = self.state[parameter], groups[parameter]
            direction = masked(mean, group)
            parameter.copy_(state["common_weights"].sub_(direction, alpha=state["local_rates"]))
            torch.mul(direction, self._root(parameter, group), out=state["exp_avg"])
            state["local_steps"], state["local_rates"] = 0, 0.0

    def _average_edited_weights(self) -> None:
        """What a script writes to weights that are apart is no step, and must not be rounded."""
        if not (apart := list(self._apart())):
            return
        edits = torch.stack([_checksum_of(p) != self.state[p]["checksum"] for p in apart]).float()
        self._ranks.average([edits])
        for parameter, is_edited in zip(apart, edits.tolist(), strict=True):
            if is_edited:
                state = self.state[parameter]
                self._ranks.average([parameter, state["exp_avg"]])
                state["local_steps"], state["local_rates"] = 0, 0.0


def _checksum_of(weights: torch.Tensor) -> torch.Tensor:
    return (exact(weights).reshape(-1).view(torch.int32).sum() % _CHECKSUM_MODULUS).float()
