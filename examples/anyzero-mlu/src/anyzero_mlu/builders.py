"""Cambricon's fused Adam, and the norm."""

import torch
from anyzero.hal import ops

_DECOUPLED, _BIAS_CORRECTED = 1, 1


class CambriconAdam(ops.OperatorAdam):
    """An Adam op on Cambricon's fused operator."""

    def update(
        self,
        master: torch.Tensor,
        gradient: torch.Tensor,
        mean: torch.Tensor,
        square: torch.Tensor,
        step: int,
        group: ops.AdamGroup,
    ) -> None:
        no_overflow = master.new_zeros(1, dtype=torch.int32)
        tensors = [gradient], [master], [mean], [square]
        settings = group.lr, group.beta1, group.beta2, group.eps
        torch.ops.torch_mlu.fused_adam(
            no_overflow, *tensors, *settings, step, _DECOUPLED, _BIAS_CORRECTED, group.weight_decay
        )


class AdamBuilder(ops.AdamBuilder):
    """The builder of `CambriconAdam`."""

    def load_native(self) -> ops.AdamOp:
        if not hasattr(torch.ops.torch_mlu, "fused_adam"):
            raise NotImplementedError("this torch_mlu has no fused_adam")
        return CambriconAdam()


class NormBuilder(ops.NormBuilder):
    """The builder of the norm op, from torch's reductions."""

    def load_native(self) -> ops.NormOp:
        return ops.TorchNorm()
