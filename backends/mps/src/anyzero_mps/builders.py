"""torch's own fused AdamW and reductions, which have Metal kernels."""

from anyzero.hal import ops


class AdamBuilder(ops.AdamBuilder):
    """The builder of Adam's step, from torch's fused operator."""

    def load_native(self) -> ops.AdamOp:
        return ops.TorchFusedAdam()


class NormBuilder(ops.NormBuilder):
    """The builder of the norm op, from torch's reductions."""

    def load_native(self) -> ops.NormOp:
        return ops.TorchNorm()
