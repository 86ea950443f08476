"""Learn how an optimizer behaves from a twin of it, which steps on other tensors."""

import inspect
import io
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from anyzero.hal.accelerator import get_accelerator
from anyzero.optim._torch_private import without_compiler
from anyzero.optim.kinds import start_state

_STEPS = 8  # some optimizers adapt only after their first few
# The methods may have been replaced by functions that are bound to the original.
_NOT_TAKEN = ("step", "zero_grad", "state", "param_groups")
_SHARED = (nn.Parameter, nn.Module, Optimizer, type)


class Twin:
    """An optimizer's class and attributes, over other groups, without its state or hooks."""

    def __init__(
        self,
        optimizer: Optimizer,
        groups: Sequence[Mapping[str, Any]],
        copy: Callable[[Any], Any] = lambda value: value,
    ) -> None:
        self.optimizer = twin = object.__new__(type(optimizer))
        for name, value in vars(optimizer).items():
            if name not in _NOT_TAKEN and not inspect.isfunction(getattr(type(twin), name, None)):
                vars(twin)[name] = value if name.endswith("_hooks") else copy(value)
        own = [{k: list(v) if k == "params" else copy(v) for k, v in g.items()} for g in groups]
        for group in own:
            group.pop("param_names", None)
        # This also gives it empty state and hooks of its own.
        Optimizer.__init__(twin, own, dict(twin.defaults))
        for group in own:
            for tensor in group["params"]:
                start_state(twin, tensor)

    def step(self) -> None:
        type(self.optimizer).step(self.optimizer)


def twin_for_trial(optimizer: Optimizer, groups: Sequence[Mapping[str, Any]]) -> Twin:
    """A twin that shares nothing with the optimizer, and is ready to move its tensors."""
    twin = Twin(optimizer, groups, _copy_of)
    for group in twin.optimizer.param_groups:
        if (rate := group.get("lr")) is not None:  # a warm-up's 0 would hide everything
            group["lr"] = rate * 0 + 0.01
    train = getattr(twin.optimizer, "train", None)
    if inspect.ismethod(train) and inspect.signature(train).parameters.keys() <= {"mode"}:
        train()  # a schedule-free optimizer does not step without it
    return twin


@contextmanager
def on_trial() -> Iterator[None]:
    """Around a twin's steps. They compile nothing, and leave the random numbers as they were."""
    accelerator = get_accelerator()
    on_host, on_device = torch.get_rng_state(), accelerator.get_rng_state()
    try:
        with torch.inference_mode(False), torch.no_grad(), without_compiler():
            yield
    finally:
        accelerator.set_rng_state(on_device)
        torch.set_rng_state(on_host)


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
    with on_trial():
        values = samples[0].clone()
        twin = twin_for_trial(optimizer, [{**group, "params": [values]}])
        for gradient in samples[1:]:
            values.grad = gradient.clone()
            twin.step()
    return values - samples[0], twin.optimizer.state[values]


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
