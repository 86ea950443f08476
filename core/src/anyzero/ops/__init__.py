"""Ops: typed contracts, their torch references, and the builders that load native versions."""

from anyzero.ops.builder import OpBuilder
from anyzero.ops.builders import (
    AdagradBuilder,
    AdamBuilder,
    AsyncIOBuilder,
    LionBuilder,
    NormBuilder,
    SgdBuilder,
)
from anyzero.ops.cmake import CMakeBuild
from anyzero.ops.contracts import Chunk, NormOp, SegmentTable, StepControl, StepOp
from anyzero.ops.files import AsyncIOOp, IOHandle, IORequest
from anyzero.ops.open_file import OpenFile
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
from anyzero.ops.pointers import (
    PointerAdagrad,
    PointerAdam,
    PointerKernels,
    PointerLion,
    PointerNorm,
    PointerSgd,
    step_addresses,
)

__all__ = [
    "AdagradBuilder",
    "AdagradGroup",
    "AdagradOp",
    "AdamBuilder",
    "AdamGroup",
    "AdamOp",
    "AsyncIOBuilder",
    "AsyncIOOp",
    "CMakeBuild",
    "Chunk",
    "IOHandle",
    "IORequest",
    "LionBuilder",
    "LionGroup",
    "LionOp",
    "NormBuilder",
    "NormOp",
    "OpBuilder",
    "OpenFile",
    "OperatorAdam",
    "PointerAdagrad",
    "PointerAdam",
    "PointerKernels",
    "PointerLion",
    "PointerNorm",
    "PointerSgd",
    "SegmentTable",
    "SgdBuilder",
    "SgdGroup",
    "SgdOp",
    "StepControl",
    "StepOp",
    "TorchFusedAdam",
    "TorchNorm",
    "step_addresses",
]
