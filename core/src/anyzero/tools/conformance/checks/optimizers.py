"""The settings and inputs with which each element-wise optimizer is checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from anyzero.hal import ops


def _positive(length: int) -> torch.Tensor:
    return torch.rand(length) + 0.05


def _eighths(length: int) -> torch.Tensor:
    return (torch.randn(length) * 8).round() / 8


def _odd_eighths(length: int) -> torch.Tensor:
    return (torch.randn(length) * 4).round() / 4 + 1 / 8


@dataclass(frozen=True)
class Optimizer:
    """An optimizer's op, and the settings and values to try it with."""

    builder: type[ops.OpBuilder[Any]]
    groups: tuple[Any, Any, Any]
    """Large rates, decays and epsilons, so that a mistake in any term outgrows the tolerance."""
    state: tuple[Callable[[int], torch.Tensor], ...]
    gradient: Callable[[int], torch.Tensor] = torch.randn

    @property
    def member(self) -> str:
        return self.builder.__name__

    def reference(self) -> ops.StepOp[Any]:
        op: ops.StepOp[Any] = self.builder().load_reference()
        return op


OPTIMIZERS = (
    Optimizer(
        ops.AdamBuilder,
        (
            ops.AdamGroup(lr=0.05, eps=0.1, weight_decay=0.1),
            ops.AdamGroup(lr=0.02, beta1=0.8, beta2=0.95, weight_decay=0.3, decoupled=False),
            ops.AdamGroup(lr=0.03, beta1=0.0, beta2=0.9, eps=1e-3, bias_correction=False),
        ),
        state=(torch.randn, _positive),
    ),
    Optimizer(
        ops.LionBuilder,
        (
            ops.LionGroup(lr=0.05, weight_decay=0.1),
            ops.LionGroup(lr=0.02, beta1=0.5, beta2=0.8, weight_decay=0.3),
            ops.LionGroup(lr=0.03, beta1=0.0, beta2=0.9),
        ),
        # These never nearly cancel, so no sign is left to rounding.
        state=(_odd_eighths,),
        gradient=_eighths,
    ),
    Optimizer(
        ops.AdagradBuilder,
        (
            ops.AdagradGroup(lr=0.05, lr_decay=0.2, eps=0.1, weight_decay=0.1),
            ops.AdagradGroup(lr=0.02, lr_decay=1e-4, weight_decay=0.3),
            ops.AdagradGroup(lr=0.03),
        ),
        state=(_positive,),
    ),
    Optimizer(
        ops.SgdBuilder,
        (
            ops.SgdGroup(lr=0.05, momentum=0.9, dampening=0.3, weight_decay=0.1),
            ops.SgdGroup(lr=0.02, momentum=0.8, nesterov=True),
            ops.SgdGroup(lr=0.03, dampening=0.5, weight_decay=0.3),
        ),
        state=(torch.randn,),
    ),
)
