"""Load the ops that an optimizer uses, and say once if any of them is only the reference."""

from functools import cache
from typing import Any, NamedTuple

from torch.optim import Optimizer

from anyzero.errors import warn
from anyzero.hal.accelerator import Accelerator, get_host_accelerator
from anyzero.hal.accelerator.interface import builder_for
from anyzero.hal.ops import NarrowStepBuilder, NarrowStepOp, NormBuilder, NormOp, OpBuilder, StepOp
from anyzero.optim.rules.formulas import Formula, formula_of


class Kernels(NamedTuple):
    """The ops that an engine's step uses."""

    norm: NormOp
    step: StepOp[Any] | None = None
    """The op that stands in for the optimizer, if one can."""


def load_kernels(accelerator: Accelerator, optimizer: Optimizer | None) -> Kernels:
    formula = formula_of(optimizer) if optimizer else None
    kinds: list[type[OpBuilder[Any]]] = [NormBuilder, formula.builder] if formula else [NormBuilder]
    return Kernels(*_load(accelerator, kinds, warns=optimizer is not None))


def load_host_op(formula: Formula) -> StepOp[Any]:
    """The CPU's op, which steps on the state that is offloaded."""
    op: StepOp[Any] = _load(get_host_accelerator(), [formula.builder], warns=True)[0]
    return op


def load_narrow_op(accelerator: Accelerator) -> NarrowStepOp:
    op: NarrowStepOp = _load(accelerator, [NarrowStepBuilder], warns=True)[0]
    return op


def _load(accelerator: Accelerator, kinds: list[type[OpBuilder[Any]]], warns: bool) -> list[Any]:
    builders = [builder_for(accelerator, kind) for kind in kinds]
    reasons = {b.name: reason for b in reversed(builders) if (reason := b.incompatibility())}
    if reasons and warns:
        _warn_once(
            f"Using the slower torch reference ops for {' and '.join(reasons)}: "
            + "; ".join(dict.fromkeys(reasons.values()))
        )
    return [builder.load() for builder in builders]


_warn_once = cache(warn)
