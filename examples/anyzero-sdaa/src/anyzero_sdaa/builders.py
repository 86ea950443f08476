"""Tecorigin's fused Adam, and the norm."""

import torch
from anyzero.hal import ops


class TecoriginAdam(ops.OperatorAdam):
    """An Adam op on Tecorigin's fused operator."""

    def update(
        self,
        master: torch.Tensor,
        gradient: torch.Tensor,
        mean: torch.Tensor,
        square: torch.Tensor,
        step: int,
        group: ops.AdamGroup,
    ) -> None:
        tensors = [gradient], [master], [mean], [square]
        settings = group.beta1, group.beta2, group.eps, group.lr, group.weight_decay
        decoupled, bias_corrected = 1, 1
        torch.ops.sdaa.fused_adam(*tensors, [], *settings, decoupled, step, bias_corrected)


class AdamBuilder(ops.AdamBuilder):
    """The builder of `TecoriginAdam`."""

    def load_native(self) -> ops.AdamOp:
        if not hasattr(torch.ops.sdaa, "fused_adam"):
            raise NotImplementedError("this torch_sdaa has no fused_adam")
        return TecoriginAdam()


class NormBuilder(ops.NormBuilder):
    """The builder of the norm op, from torch's reductions."""

    def load_native(self) -> ops.NormOp:
        return ops.TorchNorm()
