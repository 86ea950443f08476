"""The exact and the frozen steps that the three 1-bit optimizers share."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from anyzero.optim.classes.base import Group, PlainOptimizer, exact, rounding_once
from anyzero.optim.classes.one_bit.ranks import Ranks

OUTLIER = 4.0
"""In standard deviations. Once the variance is frozen, no gradient counts for more than this."""

State = dict[str, Any]
Groups = Mapping[torch.Tensor, Group]
"""Some parameters, each with its group."""

_SCHEDULE: Any = "schedule"
"""The key in the optimizer's state of what belongs to no parameter."""


class OneBitOptimizer(PlainOptimizer):
    """What the three have in common. A parameter's step is either exact or frozen.

    An *exact* step has the mean gradient, and updates the variance. A *frozen* step has only this
    rank's gradient. A parameter that has missed exact steps, being unused or new, makes them up.
    """

    _SHAPED: ClassVar[tuple[str, ...]] = ("exp_avg", "exp_avg_sq")
    """The keys of the state that is shaped like its parameter."""
    _SCALARS: ClassVar[dict[str, float]] = {}
    """The first values of the state that stays on the device, so that no step waits for it."""
    _NUMBERS: ClassVar[dict[str, float]] = {"step": 0, "variance_steps": 0}
    _ranks = Ranks()
    """An engine puts its own here, for the length of a step."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            _check_group(self.param_groups[-1])
        except ValueError:
            self.param_groups.pop()
            raise

    def _exact_steps_by(self, step: int) -> int:
        """How many of the steps up to that one are exact. The first step is 1."""
        raise NotImplementedError

    def _next_step_is_exact(self, state: Mapping[Any, Any]) -> bool:
        taken = state.get(_SCHEDULE, {}).get("step", 0)
        return self._exact_steps_by(taken + 1) > self._exact_steps_by(taken)

    def _fill_state(self, state: State, parameter: torch.Tensor) -> State:
        """Give the parameter's state the first value of each key that it lacks."""
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        for key, number in self._NUMBERS.items():
            state[key] = type(number)(state.get(key, number))
        for key in self._SHAPED:
            if key not in state:
                state[key] = torch.zeros_like(parameter, dtype=dtype)
        for key, scalar in self._SCALARS.items():
            if key not in state:
                state[key] = parameter.new_full((), scalar, dtype=dtype)
        return state

    def _update(self) -> None:
        schedule = self.state[_SCHEDULE]
        schedule["step"] = step = schedule.get("step", 0) + 1
        due = self._exact_steps_by(step)
        exact_ones: dict[torch.Tensor, Group] = {}
        frozen_ones: dict[torch.Tensor, Group] = {}
        for parameter, group in self._members().items():
            if parameter.grad is not None:
                state = self._fill_state(self.state[parameter], parameter)
                state["step"] += 1
                is_exact = state["variance_steps"] < due or group.get("non_freeze")
                is_exact = is_exact and not is_apart(state)
                (exact_ones if is_exact else frozen_ones)[parameter] = group
        self._ranks.average_gradients(exact_ones)
        for parameter, group in exact_ones.items():
            self._take_exact_step(parameter, group)
        self._take_frozen_steps(frozen_ones, step)

    def _members(self) -> dict[torch.Tensor, Group]:
        return {p: group for group in self.param_groups for p in group["params"] if p.numel()}

    # ---- The two kinds of step -------------------------------------------------------------------

    def _take_exact_step(self, parameter: torch.Tensor, group: Group) -> None:
        state, (beta1, beta2) = self.state[parameter], group["betas"]
        gradient = _gradient_of(parameter)
        state["variance_steps"] += 1
        state["exp_avg"].lerp_(gradient, 1 - beta1)
        state["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        self._move(parameter, group, state["exp_avg"] / self._root(parameter, group))

    def _take_frozen_steps(self, groups: Groups, step: int) -> None:
        roots: dict[torch.Tensor, torch.Tensor] = {}

        def own_direction(parameter: torch.Tensor) -> torch.Tensor:
            roots[parameter] = self._root(parameter, groups[parameter])
            return self._own_direction(parameter, groups[parameter], roots[parameter])

        for parameter, mean in self._ranks.average_signs(groups, own_direction):
            group = groups[parameter]
            self._end_frozen_step(parameter, group, masked(mean, group), roots.pop(parameter))

    def _own_direction(
        self, parameter: torch.Tensor, group: Group, root: torch.Tensor
    ) -> torch.Tensor:
        """The momentum with this rank's gradient in it, over the root.

        A live variance would rise to meet a gradient far above it, such as that of an embedding's
        row which the warm-up never saw. A frozen one cannot, so such a gradient is cut short.
        """
        state, (beta1, beta2) = self.state[parameter], group["betas"]
        # The variance is that of the ranks' mean, which is less noisy, and it started from 0.
        limit = OUTLIER * math.sqrt(self._ranks.size / (1 - beta2 ** state["variance_steps"]))
        gradient = (_gradient_of(parameter) / root).clamp_(-limit, limit)
        return masked((state["exp_avg"] / root).lerp_(gradient, 1 - beta1), group)

    def _end_frozen_step(
        self, parameter: torch.Tensor, group: Group, direction: torch.Tensor, root: torch.Tensor
    ) -> None:
        torch.mul(direction, root, out=self.state[parameter]["exp_avg"])
        self._move(parameter, group, direction)

    # ---- Adam's arithmetic -----------------------------------------------------------------------

    def _move(self, parameter: torch.Tensor, group: Group, direction: torch.Tensor) -> None:
        with rounding_once(parameter) as weights:
            apply_decay(weights, group).sub_(direction, alpha=self._rate(parameter, group))

    def _root(self, parameter: torch.Tensor, group: Group) -> torch.Tensor:
        """What the momentum is divided by. The bias correction is left to `_rate`."""
        state = self.state[parameter]
        return root_of(state["exp_avg_sq"], group, _corrections(state, group)[1])

    def _rate(self, parameter: torch.Tensor, group: Group) -> float:
        first, second = _corrections(self.state[parameter], group)
        return float(group["lr"]) * second / first


def is_apart(state: Mapping[str, Any]) -> bool:
    """Whether the parameter with that state has taken local steps since the ranks last met."""
    return bool(state.get("local_steps"))


def defaults_of(*values: Any) -> dict[str, Any]:
    """The settings of a group that all three have, from values in the order of these keys."""
    keys = "lr", "bias_correction", "betas", "eps", "eps_inside_sqrt", "weight_decay"
    return dict(zip(keys, values, strict=True))


def require_counts(**counts: int) -> None:
    for name, count in counts.items():
        if count < 1 or count != int(count):
            raise ValueError(f"{name} must be a whole number of at least 1, not {count}")


def _check_group(group: Group) -> None:
    if not group["eps"] > 0:
        raise ValueError("eps must be above 0, since a frozen variance may be 0")
    if not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas must be from 0 to below 1, not {group['betas']}")
    if (mask := group.get("exp_avg_mask")) is None:
        return
    for parameter in group["params"]:
        shape = getattr(parameter, "ds_shape", parameter.shape)
        try:
            mask.expand(shape)
        except (AttributeError, RuntimeError):
            raise ValueError(
                f"exp_avg_mask must be a tensor that fits each parameter of its group, and one "
                f"of them has the shape {tuple(shape)}"
            ) from None


def _gradient_of(parameter: torch.Tensor) -> torch.Tensor:
    assert parameter.grad is not None
    return exact(parameter.grad.to_dense())


def masked(direction: torch.Tensor, group: Group) -> torch.Tensor:
    """Multiply it in place by the group's `exp_avg_mask`, if there is one."""
    if group.get("exp_avg_mask") is None:
        return direction
    group["exp_avg_mask"] = group["exp_avg_mask"].to(direction.device)
    return direction.mul_(group["exp_avg_mask"])


def apply_decay(weights: torch.Tensor, group: Group) -> torch.Tensor:
    decay = group["weight_decay"]
    return weights.mul_(1 - float(group["lr"]) * decay) if decay else weights


def _corrections(state: State, group: Group) -> tuple[float, float]:
    """What the momentum, and the root of the variance, are divided by."""
    if not group["bias_correction"]:
        return 1, 1
    beta1, beta2 = group["betas"]
    return 1 - beta1 ** state["step"], math.sqrt(1 - beta2 ** state["variance_steps"])


def root_of(variance: torch.Tensor, group: Group, correction: float = 1) -> torch.Tensor:
    """`eps` is scaled as it would be if the variance had been corrected first."""
    if group["eps_inside_sqrt"]:
        return variance.add(group["eps"] * correction**2).sqrt_()
    return variance.sqrt().add_(group["eps"] * correction)
