"""The optimizers that a fused op can stand in for, each with how it reads a group."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from anyzero.hal import ops
from anyzero.hal.ops.checks import FLOATS
from anyzero.optim import classes
from anyzero.optim.kinds import kind_of

_Group = Mapping[str, Any]


@dataclass(frozen=True)
class Formula:
    """The op that can stand in for an optimizer, and how to read that optimizer's settings."""

    builder: type[ops.OpBuilder[Any]]
    read: Callable[[_Group], Any]
    """A group's settings, as the op takes them."""
    has_step: bool = True
    """Whether the optimizer's own state has a count of steps."""


def _numbers(group: _Group, *keys: str) -> dict[str, Any]:
    numbers = {key: float(group[key]) for key in ("lr", "weight_decay", *keys) if key != "betas"}
    if "betas" in keys:
        numbers["beta1"], numbers["beta2"] = map(float, group["betas"])
    return numbers


def _adam(group: _Group, decoupled: bool = False) -> ops.AdamGroup:
    return ops.AdamGroup(
        **_numbers(group, "betas", "eps"),
        decoupled=group.get("decoupled_weight_decay", decoupled),
        bias_correction=group.get("bias_correction", True),
    )


def _lion(group: _Group) -> ops.LionGroup:
    return ops.LionGroup(**_numbers(group, "betas"))


def _adagrad(group: _Group) -> ops.AdagradGroup:
    return ops.AdagradGroup(**_numbers(group, "lr_decay", "eps"))


def _sgd(group: _Group) -> ops.SgdGroup:
    return ops.SgdGroup(**_numbers(group, "momentum", "dampening"), nesterov=group["nesterov"])


_FORMULAS: dict[type, Formula] = {
    torch.optim.Adam: Formula(ops.AdamBuilder, _adam),
    torch.optim.AdamW: Formula(ops.AdamBuilder, partial(_adam, decoupled=True)),
    classes.Adam: Formula(ops.AdamBuilder, _adam),
    classes.Lion: Formula(ops.LionBuilder, _lion),
    torch.optim.Adagrad: Formula(ops.AdagradBuilder, _adagrad),
    torch.optim.SGD: Formula(ops.SgdBuilder, _sgd, has_step=False),
}


def formula_of(optimizer: Optimizer) -> Formula | None:
    """`None` if the optimizer has no op, or has settings or dtypes that its op lacks."""
    for group in optimizer.param_groups:
        dtypes = {parameter.dtype for parameter in group["params"] if parameter.requires_grad}
        if group.get("amsgrad") or group.get("maximize") or not dtypes <= set(FLOATS):
            return None
    return _FORMULAS.get(kind_of(optimizer))
