"""Gaudi's fused AdamW, corrected to give torch's result, and the norm."""

import math

import torch

from anyzero.hal import ops
from anyzero_hpu import bridge


class GaudiAdam(ops.OperatorAdam):
    """An Adam op on Gaudi's fused operator.

    The operator divides by `sqrt(square) + eps`, with no bias correction of `square`.

    Shrinking eps would mend that, but eps is compiled into the graph, which would then change at
    each step. So the gradient and moments go in scaled up, by a factor that is passed as data.
    """

    def __init__(self) -> None:
        self._operator = torch.ops.hpu.optimizer_adamw
        self._is_lazy = bridge.is_lazy()

    def update(
        self,
        master: torch.Tensor,
        gradient: torch.Tensor,
        mean: torch.Tensor,
        square: torch.Tensor,
        step: int,
        group: ops.AdamGroup,
    ) -> None:
        correction = math.sqrt(1 - group.beta2**step)
        kept = 1 - group.lr * group.weight_decay
        negative_rate = master.new_tensor([-group.lr * correction / (1 - group.beta1**step)])
        decay = (kept,) if self._is_lazy else (master.new_tensor([kept]), kept != 1)

        def call(gradient: torch.Tensor) -> None:
            tensors = [gradient], [master], [mean], [square]
            self._operator(*tensors, negative_rate, group.beta1, group.beta2, group.eps, *decay)

        if 1 - correction < torch.finfo(torch.float32).eps:
            call(gradient)
            return
        divisor = master.new_tensor([correction])
        squared = divisor.square()
        mean.div_(divisor)
        square.div_(squared)
        call(gradient / divisor)
        mean.mul_(divisor)
        square.mul_(squared)


class AdamBuilder(ops.AdamBuilder):
    """The builder of `GaudiAdam`."""

    def load_native(self) -> ops.AdamOp:
        if not hasattr(torch.ops.hpu, "optimizer_adamw"):
            raise NotImplementedError("this Gaudi bridge has no hpu::optimizer_adamw")
        return GaudiAdam()


class NormBuilder(ops.NormBuilder):
    """The builder of the norm op, from torch's reductions."""

    def load_native(self) -> ops.NormOp:
        return ops.TorchNorm()
