"""Learn how an optimizer behaves from a twin of it, which steps on other tensors."""

import inspect
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from anyzero.optim.kinds import start_state

_STEPS = 8  # some optimizers adapt only after their first few
# The methods may have been replaced by functions that are bound to the original.
_NOT_TAKEN = ("step", "zero_grad", "state", "param_groups")
_SHARED = (nn.Parameter, nn.Module, Optimizer, type)


class Twin:
    """An optimizer's class and one of its groups, over one tensor, without its state or hooks."""

    def __init__(
        self,
        optimizer: Optimizer,
        group: Mapping[str, Any],
        tensor: torch.Tensor,
        copy: Callable[[Any], Any] = lambda value: value,
    ) -> None:
        self._tensor, self._twin = tensor, object.__new__(type(optimizer))
        for name, value in vars(optimizer).items():
            if name not in _NOT_TAKEN:
                vars(self._twin)[name] = value if name.endswith("_hooks") else copy(value)
        group = {key: copy(value) for key, value in group.items() if key != "params"}
        # This also gives it empty state and hooks of its own.
        Optimizer.__init__(self._twin, [{**group, "params": [tensor]}], dict(self._twin.defaults))
        start_state(self._twin, tensor)

    @property
    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = self._twin.state[self._tensor]
        return state

    def step(self, gradient: torch.Tensor) -> None:
        self._tensor.grad = gradient
        type(self._twin).step(self._twin)


def samples(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Values and then gradients, which differ in scale along the tensor and have a drift."""
    length, generator = torch.Size(shape).numel(), torch.Generator().manual_seed(0)
    noise = torch.randn(1 + _STEPS, length, generator=generator, device="cpu")
    scales = torch.linspace(0.1, 2, length, device="cpu")
    return ((noise + noise[1]) * scales).view(-1, *shape).to(device)


def try_out(
    optimizer: Optimizer, group: Mapping[str, Any], samples: torch.Tensor
) -> tuple[torch.Tensor, dict[str, Any]]:
    """How far a twin's steps move the first sample, and the state that they leave."""
    values = samples[0].clone()
    # A warm-up may have set the rate to 0, which would hide everything.
    group = group if group.get("lr") is None else {**group, "lr": 0.01}
    twin = Twin(optimizer, group, values, _copy_of)
    with torch.no_grad():
        for gradient in samples[1:]:
            twin.step(gradient.clone())
    return values - samples[0], twin.state


def _copy_of(value: Any) -> Any:
    """A deep copy that stops at parameters and at what holds them, as `deepcopy` cannot."""
    kept: list[Any] = []

    class KeepingPickler(pickle.Pickler):
        """A pickler that puts tensors and shared objects in `kept`, and writes their indices."""

        def persistent_id(self, part: Any) -> int | None:
            if isinstance(part, _SHARED) or inspect.isroutine(part):
                kept.append(part)
            elif isinstance(part, torch.Tensor):
                kept.append(part.detach().clone())
            else:
                return None
            return len(kept) - 1

    class KeptUnpickler(pickle.Unpickler):
        """An unpickler that takes them from there."""

        def persistent_load(self, index: int) -> Any:
            return kept[index]

    try:
        KeepingPickler(stream := io.BytesIO()).dump(value)
        return KeptUnpickler(io.BytesIO(stream.getvalue())).load()
    except Exception:  # a lock, a file or a process group can only be shared
        return value


def small_shape(dimensions: int) -> tuple[int, ...]:
    """A shape with no two sizes alike, and never a scalar's, so state shows what it follows."""
    return tuple(range(2, 2 + max(1, dimensions)))
