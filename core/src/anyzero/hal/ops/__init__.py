"""Ops: typed contracts, their torch references, and the builders that load native versions."""

from anyzero.hal.ops.builder import OpBuilder
from anyzero.hal.ops.builders import (
    AdagradBuilder,
    AdamBuilder,
    AsyncIOBuilder,
    LionBuilder,
    NormBuilder,
    SgdBuilder,
)
from anyzero.hal.ops.cmake import CMakeBuild
from anyzero.hal.ops.contracts import Chunk, NormOp, SegmentTable, StepControl, StepOp
from anyzero.hal.ops.files import AsyncIOOp, IOHandle, IORequest
from anyzero.hal.ops.open_file import OpenFile
from anyzero.hal.ops.operators import OperatorAdam, TorchFusedAdam, TorchNorm
from anyzero.hal.ops.optimizers import (
    AdagradGroup,
    AdagradOp,
    AdamGroup,
    AdamOp,
    LionGroup,
    LionOp,
    SgdGroup,
    SgdOp,
)
from anyzero.hal.ops.pointers import (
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
