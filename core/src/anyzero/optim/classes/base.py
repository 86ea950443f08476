"""What the optimizer classes have in common."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

Group = dict[str, Any]


class PlainOptimizer(Optimizer):
    """An optimizer in plain torch operations. A subclass gives only the update.

    Its state and its arithmetic are in fp32, even for parameters in bf16 or fp16.
    """

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        restore_exact_state(self, state_dict)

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
                    yield parameter, exact(parameter.grad), group

    def _advance(self, parameter: torch.Tensor, *keys: str) -> dict[str, Any]:
        """The parameter's state, with this step counted. Each of `keys` starts as zeros."""
        state: dict[str, Any] = self.state[parameter]
        for key in keys:
            state[key] = exact(state[key] if key in state else torch.zeros_like(parameter))
        state["step"] = int(state.get("step", 0)) + 1
        return state

    def _advance_moments(
        self, parameter: torch.Tensor, gradient: torch.Tensor, group: Group
    ) -> dict[str, Any]:
        state, (beta1, beta2) = self._advance(parameter, "exp_avg", "exp_avg_sq"), group["betas"]
        state["exp_avg"].lerp_(gradient, 1 - beta1)
        state["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        return state


def exact(tensor: torch.Tensor) -> torch.Tensor:
    """A copy in fp32 if it is in a lower precision, and otherwise the tensor itself."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@contextmanager
def rounding_once(parameter: torch.Tensor) -> Iterator[torch.Tensor]:
    """The parameter's exact values, for the body to update."""
    yield (weights := exact(parameter))
    if weights is not parameter:
        parameter.copy_(weights)


def restore_exact_state(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Undo the rounding to each parameter's dtype that torch's `load_state_dict` has done."""
    for saved, group in zip(state_dict["param_groups"], optimizer.param_groups, strict=True):
        for index, parameter in zip(saved["params"], group["params"], strict=True):
            for key, value in state_dict["state"].get(index, {}).items():
                if key != "step" and isinstance(value, torch.Tensor):
                    dtype = torch.promote_types(parameter.dtype, torch.float32)
                    optimizer.state[parameter][key] = value.to(parameter.device, dtype)


def bias_corrections(group: Group, step: int) -> tuple[float, float]:
    """What the first moment, and the root of the second, are divided by."""
    beta1, beta2 = group["betas"]
    return (1 - beta1**step, (1 - beta2**step) ** 0.5) if group["bias_correction"] else (1, 1)
