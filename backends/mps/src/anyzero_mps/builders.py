"""torch's own fused AdamW and reductions, which have Metal kernels."""

from anyzero.hal import ops


class AdamBuilder(ops.AdamBuilder):
    def load_native(self) -> ops.AdamOp:
        return ops.TorchFusedAdam()


class NormBuilder(ops.NormBuilder):
    def load_native(self) -> ops.NormOp:
        return ops.TorchNorm()
