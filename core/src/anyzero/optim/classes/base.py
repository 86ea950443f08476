"""What the optimizer classes have in common."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

Group = dict[str, Any]


class PlainOptimizer(Optimizer):
    """An optimizer in plain torch operations. A subclass gives only the update."""

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            self._update(**options)
        return loss

    def _update(self) -> None:
        raise NotImplementedError

    def _with_gradients(self) -> Iterator[tuple[torch.Tensor, torch.Tensor, Group]]:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    yield parameter, parameter.grad, group

    def _advance(self, parameter: torch.Tensor, *keys: str) -> dict[str, Any]:
        """The parameter's state, with this step counted. Each of `keys` starts as zeros."""
        state: dict[str, Any] = self.state[parameter]
        state.update({key: torch.zeros_like(parameter) for key in keys if key not in state})
        state["step"] = int(state.get("step", 0)) + 1
        return state

    def _advance_moments(
        self, parameter: torch.Tensor, gradient: torch.Tensor, group: Group
    ) -> dict[str, Any]:
        state, (beta1, beta2) = self._advance(parameter, "exp_avg", "exp_avg_sq"), group["betas"]
        state["exp_avg"].lerp_(gradient, 1 - beta1)
        state["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        return state


def bias_corrections(group: Group, step: int) -> tuple[float, float]:
    """What the first moment, and the root of the second, are divided by."""
    beta1, beta2 = group["betas"]
    return (1 - beta1**step, (1 - beta2**step) ** 0.5) if group["bias_correction"] else (1, 1)
