"""Ops: typed contracts, their torch references, and the builders that load native versions."""

from anyzero.ops.builder import OpBuilder
from anyzero.ops.builders import AdamBuilder, NormBuilder
from anyzero.ops.cmake import CMakeBuild
from anyzero.ops.contracts import AdamGroup, AdamOp, Chunk, NormOp, SegmentTable, StepControl
from anyzero.ops.operators import OperatorAdam, TorchFusedAdam, TorchNorm
from anyzero.ops.pointers import PointerAdam, PointerKernels, PointerNorm

__all__ = [
    "AdamBuilder",
    "AdamGroup",
    "AdamOp",
    "CMakeBuild",
    "Chunk",
    "NormBuilder",
    "NormOp",
    "OpBuilder",
    "OperatorAdam",
    "PointerAdam",
    "PointerKernels",
    "PointerNorm",
    "SegmentTable",
    "StepControl",
    "TorchFusedAdam",
    "TorchNorm",
]
