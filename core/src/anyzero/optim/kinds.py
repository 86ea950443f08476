"""Which arithmetic an optimizer is known to have. A stranger's subclass may have changed it."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from anyzero.optim import classes

ClassT = TypeVar("ClassT", bound=type[Optimizer])

_TORCH = "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD".split()
ELEMENTWISE = {getattr(torch.optim, name) for name in _TORCH} | {classes.Adam, classes.Lion}
MUONS = {classes.Muon, getattr(torch.optim, "Muon", classes.Muon)}  # older torch has none
_ONE_BIT = {classes.OneBitAdam, classes.ZeroOneAdam, classes.OneBitLamb}
_KNOWN = {*ELEMENTWISE, *MUONS, *_ONE_BIT, classes.Lamb}
_thin_subclasses: set[type] = set()


def thin_subclass(subclass: ClassT) -> ClassT:
    """Marks a class that steps just as its base does, so the engine treats it as that base."""
    _thin_subclasses.add(subclass)
    return subclass


def kind_of(optimizer: Optimizer) -> type:
    return next(kind for kind in type(optimizer).__mro__ if kind not in _thin_subclasses)


def is_known(optimizer: Optimizer) -> bool:
    """Whether a rule is known to step it properly on shards."""
    return kind_of(optimizer) in _KNOWN


def family_of(optimizer: Optimizer) -> str:
    """A name that the optimizers which can take each other's state have in common."""
    kind = next((kind for kind in type(optimizer).__mro__ if kind in _KNOWN), type(optimizer))
    return kind.__name__.removeprefix("Fused").replace("AdamW", "Adam")


def initial_value(optimizer: Optimizer) -> float:
    """What state starts at. It is 0 for all but Adagrad."""
    return float(optimizer.defaults.get("initial_accumulator_value", 0))


def start_state(optimizer: Optimizer, tensor: torch.Tensor) -> None:
    """Give Adagrad state for the tensor. Older torch makes it only when the optimizer is built."""
    if kind_of(optimizer) is torch.optim.Adagrad and not optimizer.state.get(tensor):
        start = torch.full_like(tensor, initial_value(optimizer))
        optimizer.state[tensor] = {"step": torch.zeros((), device="cpu"), "sum": start}


def is_made_for_placeholder(state: Mapping[str, Any]) -> bool:
    """Whether the state is empty tensors, as it is if it was made under `zero.Init`."""
    return any(isinstance(value, torch.Tensor) and not value.numel() for value in state.values())
