"""A group's hyper-parameters, to and from plain data."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from anyzero.errors import CheckpointError

# These say what a group holds and which of torch's kernels steps it, so they belong to this run.
_NOT_SAVED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


def of_group(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _plain(value) for key, value in group.items() if key not in _NOT_SAVED}


def check_groups(optimizer: Optimizer, saved: Sequence[Mapping[str, Any]]) -> None:
    if len(saved) != len(optimizer.param_groups):
        raise CheckpointError(
            f"The saved optimizer has {len(saved)} parameter groups, but this one has "
            f"{len(optimizer.param_groups)}. Group the parameters as they were, or pass "
            "load_optimizer_states=False."
        )


def load_group(group: dict[str, Any], saved: Mapping[str, Any]) -> None:
    for key, value in of_group(saved).items():
        if isinstance(group.get(key), torch.Tensor):
            group[key].copy_(torch.tensor(value, dtype=group[key].dtype))
        else:
            group[key] = tuple(value) if isinstance(group.get(key), tuple) else value


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(member) for member in value]
    return value.tolist() if hasattr(value, "tolist") else copy.deepcopy(value)
