"""Ops: typed contracts, their torch references, and the builders that load native versions."""

from anyzero.ops.builder import OpBuilder
from anyzero.ops.builders import AdagradBuilder, AdamBuilder, LionBuilder, NormBuilder, SgdBuilder
from anyzero.ops.cmake import CMakeBuild
from anyzero.ops.contracts import Chunk, NormOp, SegmentTable, StepControl, StepOp
from anyzero.ops.operators import OperatorAdam, TorchFusedAdam, TorchNorm
from anyzero.ops.optimizers import (
    AdagradGroup,
    AdagradOp,
    AdamGroup,
    AdamOp,
    LionGroup,
    LionOp,
    SgdGroup,
    SgdOp,
)
from anyzero.ops.pointers import PointerAdam, PointerKernels, PointerNorm

__all__ = [
    "AdagradBuilder",
    "AdagradGroup",
    "AdagradOp",
    "AdamBuilder",
    "AdamGroup",
    "AdamOp",
    "CMakeBuild",
    "Chunk",
    "LionBuilder",
    "LionGroup",
    "LionOp",
    "NormBuilder",
    "NormOp",
    "OpBuilder",
    "OperatorAdam",
    "PointerAdam",
    "PointerKernels",
    "PointerNorm",
    "SegmentTable",
    "SgdBuilder",
    "SgdGroup",
    "SgdOp",
    "StepControl",
    "StepOp",
    "TorchFusedAdam",
    "TorchNorm",
]
