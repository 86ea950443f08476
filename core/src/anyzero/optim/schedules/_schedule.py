"""What the schedules have in common: each is a function of the number of steps taken."""

from typing import Annotated, Any

import torch
from pydantic import ConfigDict, Field, validate_call
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Steps = Annotated[int, Field(ge=0)]
Iteration = Annotated[int, Field(ge=-1)]
PerGroup = Amount | list[Amount]

checked = validate_call(config=ConfigDict(arbitrary_types_allowed=True))


class Schedule(LRScheduler):
    """The base of DeepSpeed's schedules. As in torch, `last_epoch` is the number of steps taken."""

    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        super().__init__(optimizer)
        self.base_lrs = [float(rate) for rate in self.base_lrs]
        self.step(last_batch_iteration)

    @property
    def last_batch_iteration(self) -> int:
        """DeepSpeed's count, which starts at -1."""
        return self.last_epoch - 1

    def step(self, last_batch_iteration: int | None = None) -> None:
        """Move on by one step, or to the given one, and set each group's rate."""
        self.last_epoch = 1 + (
            self.last_epoch if last_batch_iteration is None else last_batch_iteration
        )
        for group in self.optimizer.param_groups[len(self.base_lrs) :]:
            self._add_group(group.setdefault("initial_lr", float(group["lr"])))
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def _add_group(self, rate: float) -> None:
        """The optimizer has gained a group with that rate. Its other settings are the last's."""
        self.base_lrs.append(rate)

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step(int(state_dict["last_batch_iteration"]))


def per_group(optimizer: Optimizer, name: str, given: float | list[float]) -> list[float]:
    groups = len(optimizer.param_groups)
    if isinstance(given, list) and len(given) != groups:
        raise ValueError(f"{name} has {len(given)} values, but the optimizer has {groups} groups.")
    return given if isinstance(given, list) else [given] * groups


def between(starts: list[Any], ends: list[Any], fraction: float) -> list[Any]:
    return [start + (end - start) * fraction for start, end in zip(starts, ends, strict=True)]
