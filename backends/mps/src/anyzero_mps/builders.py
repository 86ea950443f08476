"""torch's own fused AdamW, which has a Metal kernel."""

from anyzero import ops


class AdamBuilder(ops.AdamBuilder):
    def load_native(self) -> ops.AdamOp:
        return ops.TorchFusedAdam()
