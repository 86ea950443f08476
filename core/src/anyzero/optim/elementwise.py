"""Find out whether an optimizer gives the same result on flat slices as on whole tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from anyzero.errors import ConfigError

_KNOWN = "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD".split()
_ROWS, _COLUMNS, _CUT = 160, 144, 1000  # large enough that factored optimizers do factor it


def require_elementwise(optimizer: Optimizer, device: torch.device) -> None:
    if any(type(optimizer) is getattr(torch.optim, name) for name in _KNOWN):
        return
    generator = torch.Generator().manual_seed(0)
    scales = torch.linspace(0.1, 2, _ROWS * _COLUMNS, device="cpu")
    samples = torch.randn(4, len(scales), generator=generator, device="cpu") * scales
    start, *gradients = samples.to(device)
    try:
        for group in optimizer.param_groups:
            trial = _Trial(optimizer, group, start, gradients)
            whole = trial.movement(lambda values: [values.view(_ROWS, _COLUMNS)])
            sliced = trial.movement(lambda values: [values[:_CUT], values[_CUT:]])
            if not (whole - sliced).norm() <= 1e-4 * whole.norm():
                raise ValueError("its step depends on the shape or the whole of a tensor")
    except Exception as error:
        raise ConfigError(
            f"{type(optimizer).__name__} cannot step on flat shards: {error}. "
            "Use an element-wise optimizer, such as AdamW or SGD, or use stage 0."
        ) from error


@dataclass
class _Trial:
    optimizer: Optimizer
    group: dict[str, Any]
    start: torch.Tensor
    gradients: list[torch.Tensor]

    def movement(self, split: Callable[[torch.Tensor], list[torch.Tensor]]) -> torch.Tensor:
        """How far a few steps of a stateless twin of the optimizer move the values."""
        values = self.start.clone()
        parameters = split(values)
        twin = object.__new__(type(self.optimizer))
        vars(twin).update(vars(self.optimizer))
        Optimizer.__init__(twin, [{**self.group, "params": parameters}], dict(twin.defaults))
        if self.group.get("lr") is not None:  # a warm-up may have set it to 0, which hides all
            twin.param_groups[0]["lr"] = 0.01
        for gradient in self.gradients:
            for parameter, piece in zip(parameters, split(gradient.clone()), strict=True):
                parameter.grad = piece
            type(twin).step(twin)
        return values - self.start
