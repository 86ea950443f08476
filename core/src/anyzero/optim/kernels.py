"""Load the step's ops, and say once if any of them is only the reference."""

from functools import cache
from typing import Any, NamedTuple

from anyzero.accelerator import Accelerator
from anyzero.errors import warn
from anyzero.ops import AdamBuilder, AdamOp, NormBuilder, NormOp, OpBuilder


class Kernels(NamedTuple):
    adam: AdamOp
    norm: NormOp


def load_kernels(accelerator: Accelerator, optimizer: Any = None) -> Kernels:
    builders: list[OpBuilder[Any]] = [
        accelerator.create_op_builder(generic.__name__) or generic()
        for generic in (AdamBuilder, NormBuilder)
    ]
    if reasons := {b.name: reason for b in builders if (reason := b.incompatibility())}:
        _warn_once(
            f"Using the slower torch reference ops for {' and '.join(reasons)}: "
            + "; ".join(dict.fromkeys(reasons.values()))
        )
    return Kernels(*(builder.load() for builder in builders))


_warn_once = cache(warn)
