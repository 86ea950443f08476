"""One builder for each op. As they stand, they load the references."""

from anyzero.ops.builder import OpBuilder
from anyzero.ops.contracts import AdamOp, NormOp
from anyzero.ops.reference import ReferenceAdam, ReferenceNorm

DEEPSPEED_NAMES = {
    "FusedAdamBuilder": "AdamBuilder",
    "CPUAdamBuilder": "AdamBuilder",
    "fused_adam": "AdamBuilder",
    "cpu_adam": "AdamBuilder",
}


class AdamBuilder(OpBuilder[AdamOp]):
    name = "adam"
    load_reference = ReferenceAdam


class NormBuilder(OpBuilder[NormOp]):
    name = "norm"
    load_reference = ReferenceNorm
