"""1-bit Adam (Tang et al., 2021), 0/1 Adam (Lu et al., 2022) and 1-bit LAMB (Li et al., 2021).

While Adam's variance stands still, its step is linear in the gradient. Each rank can then add its
own gradient to the momentum, and the ranks average that instead, at one bit for each element.

What travels is the momentum over the root of the variance, which is the step itself. All elements
of a block then have about one size, so rounding harms none more than another.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch

from anyzero.optim.classes.base import Group, PlainOptimizer, exact, rounding_once

OUTLIER = 4.0
"""In standard deviations. Once the variance is frozen, no gradient counts for more than this."""

_State = dict[str, Any]
_Groups = Mapping[torch.Tensor, Group]
"""Some parameters, each with its group."""

_SCHEDULE = "schedule"
"""The key in the optimizer's state of what belongs to no parameter."""
_CHECKSUM_MODULUS = 16_777_213  # the largest prime that fp32 holds exactly


class Ranks:
    """The ranks that step together, as such an optimizer sees them. This class is one process."""

    size = 1

    def average(self, tensors: Sequence[torch.Tensor]) -> None:
        """Replace each by its exact mean over the ranks."""

    def average_gradients(self, parameters: Iterable[torch.Tensor]) -> None:
        """The same for their gradients, unless backward has done it."""

    def average_signs(
        self, parameters: Iterable[torch.Tensor], values_of: Callable[[torch.Tensor], torch.Tensor]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each parameter, with about the mean of the ranks' values. The caller may write to it."""
        return ((parameter, values_of(parameter)) for parameter in parameters)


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

    def _fill_state(self, state: _State, parameter: torch.Tensor) -> _State:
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
        due, exact_ones, frozen_ones = self._exact_steps_by(step), {}, {}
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

    def _take_frozen_steps(self, groups: _Groups, step: int) -> None:
        roots: dict[torch.Tensor, torch.Tensor] = {}

        def own_direction(parameter: torch.Tensor) -> torch.Tensor:
            roots[parameter] = self._root(parameter, groups[parameter])
            return self._own_direction(parameter, groups[parameter], roots[parameter])

        for parameter, mean in self._ranks.average_signs(groups, own_direction):
            group = groups[parameter]
            self._end_frozen_step(parameter, group, _masked(mean, group), roots.pop(parameter))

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
        return _masked((state["exp_avg"] / root).lerp_(gradient, 1 - beta1), group)

    def _end_frozen_step(
        self, parameter: torch.Tensor, group: Group, direction: torch.Tensor, root: torch.Tensor
    ) -> None:
        torch.mul(direction, root, out=self.state[parameter]["exp_avg"])
        self._move(parameter, group, direction)

    # ---- Adam's arithmetic -----------------------------------------------------------------------

    def _move(self, parameter: torch.Tensor, group: Group, direction: torch.Tensor) -> None:
        with rounding_once(parameter) as weights:
            _decay(weights, group).sub_(direction, alpha=self._rate(parameter, group))

    def _root(self, parameter: torch.Tensor, group: Group) -> torch.Tensor:
        """What the momentum is divided by. The bias correction is left to `_rate`."""
        state = self.state[parameter]
        return _root_of(state["exp_avg_sq"], group, _corrections(state, group)[1])

    def _rate(self, parameter: torch.Tensor, group: Group) -> float:
        first, second = _corrections(self.state[parameter], group)
        return float(group["lr"]) * second / first


class OneBitAdam(OneBitOptimizer):
    """AdamW for `freeze_step` steps, whose variance then stays as it is."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        freeze_step: int = 100_000,
        bias_correction: bool = False,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        _require_counts(freeze_step=freeze_step)
        self.freeze_step = freeze_step
        defaults = _defaults(lr, bias_correction, betas, eps, eps_inside_sqrt, weight_decay)
        super().__init__(params, defaults)

    def _exact_steps_by(self, step: int) -> int:
        return min(step, self.freeze_step)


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
        _require_counts(
            var_freeze_step=var_freeze_step,
            var_update_scaler=var_update_scaler,
            local_step_scaler=local_step_scaler,
            local_step_clipper=local_step_clipper,
        )
        self.var_freeze_step, self.var_update_scaler = var_freeze_step, var_update_scaler
        self.local_step_scaler, self.local_step_clipper = local_step_scaler, local_step_clipper
        defaults = _defaults(lr, bias_correction, betas, eps, eps_inside_sqrt, weight_decay)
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

    def _take_frozen_steps(self, groups: _Groups, step: int) -> None:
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
        _decay(state["common_weights"], group)  # which is alike on every rank, and need not travel
        state["local_steps"] += 1
        state["local_rates"] += self._rate(parameter, group)
        state["checksum"].copy_(_checksum_of(parameter))

    def _meet(self, groups: _Groups) -> None:
        """The mean direction of the local steps moves the weights, and becomes the momentum."""

        def own_direction(parameter: torch.Tensor) -> torch.Tensor:
            state = self.state[parameter]
            direction: torch.Tensor
            if state["local_rates"]:
                direction = (state["common_weights"] - parameter).div_(state["local_rates"])
            else:
                direction = state["exp_avg"] / self._root(parameter, groups[parameter])
            return direction

        for parameter, mean in self._ranks.average_signs(groups, own_direction):
            state, group = self.state[parameter], groups[parameter]
            direction = _masked(mean, group)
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


class OneBitLamb(OneBitOptimizer):
    """LAMB for `freeze_step` steps, whose variance and mean trust ratio then stay as they are.

    A factor on the frozen ratio follows how the variance would have changed since.
    """

    _SHAPED = (*OneBitOptimizer._SHAPED, "exp_avg_sq_fresh")
    _SCALARS: ClassVar[dict[str, float]] = {"lamb_coeff_freeze": 0.0, "last_factor": 1.0}

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        freeze_step: int = 100_000,
        bias_correction: bool = False,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        coeff_beta: float = 0.9,
        factor_max: float = 4.0,
        factor_min: float = 0.5,
        factor_threshold: float = 0.1,
    ) -> None:
        _require_counts(freeze_step=freeze_step)
        if not (0 <= min_coeff <= max_coeff and 0 < factor_min <= factor_max):
            raise ValueError("min_coeff and factor_min must be from 0 to max_coeff and factor_max")
        if not (0 <= coeff_beta < 1 and factor_threshold >= 0):
            raise ValueError("coeff_beta must be from 0 to below 1, and factor_threshold 0 or more")
        self.freeze_step, self.coeff_beta = freeze_step, coeff_beta
        self.factor_max, self.factor_min = factor_max, factor_min
        self.factor_threshold = factor_threshold
        self._trust_ratios: dict[torch.Tensor, torch.Tensor] = {}
        """Those of the last step."""
        defaults = _defaults(lr, bias_correction, betas, eps, eps_inside_sqrt, weight_decay)
        super().__init__(params, defaults | {"max_coeff": max_coeff, "min_coeff": min_coeff})

    def _exact_steps_by(self, step: int) -> int:
        return min(step, self.freeze_step)

    def _update(self) -> None:
        self._trust_ratios = {}
        super()._update()

    def _root(self, parameter: torch.Tensor, group: Group) -> torch.Tensor:
        return _root_of(self.state[parameter]["exp_avg_sq"], group)

    def _move(self, parameter: torch.Tensor, group: Group, direction: torch.Tensor) -> None:
        """Only an exact step comes here."""
        state = self.state[parameter]
        direction.add_(parameter, alpha=group["weight_decay"])
        of_weights, of_direction = exact(parameter).norm(), direction.norm()
        is_defined = (of_weights > 0) & (of_direction > 0)
        ratio = (of_weights / of_direction).clamp(group["min_coeff"], group["max_coeff"])
        mean = state["lamb_coeff_freeze"]
        mean.copy_(torch.where(is_defined, mean.lerp(ratio, 1 - self.coeff_beta), mean))
        state["exp_avg_sq_fresh"].copy_(state["exp_avg_sq"])
        self._move_by(parameter, group, direction, ratio.masked_fill(~is_defined, 1))

    def _end_frozen_step(
        self, parameter: torch.Tensor, group: Group, direction: torch.Tensor, root: torch.Tensor
    ) -> None:
        state, (beta1, beta2) = self.state[parameter], group["betas"]
        # No rank has the mean gradient, but the change in the momentum gives it roughly.
        gradient = (direction * root).sub_(state["exp_avg"], alpha=beta1).div_(1 - beta1)
        state["exp_avg_sq_fresh"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        torch.mul(direction, root, out=state["exp_avg"])
        factor = (root / _root_of(state["exp_avg_sq_fresh"], group)).max()
        if group["weight_decay"]:  # whose part of the direction owes nothing to the variance
            without_decay = direction.norm()
            direction.add_(parameter, alpha=group["weight_decay"])
            share = (without_decay / direction.norm()).nan_to_num(0).clamp(max=1)
            factor = factor * share + (1 - share)
        last, change = state["last_factor"], self.factor_threshold
        factor = factor.clamp(self.factor_min, self.factor_max)
        last.copy_(factor.clamp(last * (1 - change), last * (1 + change)))
        mean = state["lamb_coeff_freeze"]  # 0 if the warm-up never had a ratio
        self._move_by(parameter, group, direction, mean.masked_fill(mean == 0, 1) * last)

    def _move_by(
        self, parameter: torch.Tensor, group: Group, direction: torch.Tensor, ratio: torch.Tensor
    ) -> None:
        self._trust_ratios[parameter] = ratio
        parameter.sub_(direction.mul_(ratio), alpha=self._rate(parameter, group))


def is_apart(state: Mapping[str, Any]) -> bool:
    """Whether the parameter with that state has taken local steps since the ranks last met."""
    return bool(state.get("local_steps"))


def _defaults(*values: Any) -> dict[str, Any]:
    keys = "lr", "bias_correction", "betas", "eps", "eps_inside_sqrt", "weight_decay"
    return dict(zip(keys, values, strict=True))


def _require_counts(**counts: int) -> None:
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


def _masked(direction: torch.Tensor, group: Group) -> torch.Tensor:
    if group.get("exp_avg_mask") is None:
        return direction
    group["exp_avg_mask"] = group["exp_avg_mask"].to(direction.device)
    return direction.mul_(group["exp_avg_mask"])


def _decay(weights: torch.Tensor, group: Group) -> torch.Tensor:
    decay = group["weight_decay"]
    return weights.mul_(1 - float(group["lr"]) * decay) if decay else weights


def _corrections(state: _State, group: Group) -> tuple[float, float]:
    """What the momentum, and the root of the variance, are divided by."""
    if not group["bias_correction"]:
        return 1, 1
    beta1, beta2 = group["betas"]
    return 1 - beta1 ** state["step"], math.sqrt(1 - beta2 ** state["variance_steps"])


def _root_of(variance: torch.Tensor, group: Group, correction: float = 1) -> torch.Tensor:
    """`eps` is scaled as it would be if the variance had been corrected first."""
    if group["eps_inside_sqrt"]:
        return variance.add(group["eps"] * correction**2).sqrt_()
    return variance.sqrt().add_(group["eps"] * correction)


def _checksum_of(weights: torch.Tensor) -> torch.Tensor:
    return (exact(weights).reshape(-1).view(torch.int32).sum() % _CHECKSUM_MODULUS).float()
