"""Each element-wise optimizer's settings and contract. Kernels take a group's fields in order."""

from collections.abc import Sequence
from typing import NamedTuple

from anyzero.hal.ops.contracts import StepOp


class AdamGroup(NamedTuple):
    lr: float
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled: bool = True
    """AdamW if true. Otherwise the decay is added to the gradient."""
    bias_correction: bool = True


class AdamOp(StepOp[AdamGroup]):
    """The arithmetic of `torch.optim.Adam` and `AdamW`."""

    rule = "adam"
    state_names = ("exp_avg", "exp_avg_sq")


class LionGroup(NamedTuple):
    lr: float
    beta1: float = 0.9
    beta2: float = 0.99
    weight_decay: float = 0.0


class LionOp(StepOp[LionGroup]):
    """Lion (Chen et al., 2023), whose decay is decoupled. The sign of 0, and of NaN, is 0."""

    rule = "lion"
    state_names = ("exp_avg",)


class AdagradGroup(NamedTuple):
    lr: float
    lr_decay: float = 0.0
    eps: float = 1e-10
    weight_decay: float = 0.0


class AdagradOp(StepOp[AdagradGroup]):
    """The arithmetic of `torch.optim.Adagrad`."""

    rule = "adagrad"
    state_names = ("sum",)


class SgdGroup(NamedTuple):
    lr: float
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False


class SgdOp(StepOp[SgdGroup]):
    """The arithmetic of `torch.optim.SGD`: a segment's first step takes the gradient as its buffer.

    A group without momentum leaves the buffer alone, and if no group has any there need be none.
    """

    rule = "sgd"
    state_names = ("momentum_buffer",)

    def needs_state(self, groups: Sequence[SgdGroup]) -> bool:
        return any(group.momentum for group in groups)
