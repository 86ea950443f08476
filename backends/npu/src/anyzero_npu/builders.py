"""Ascend's fused AdamW, and the norm."""

from importlib import import_module

import torch

from anyzero.hal import ops


class AscendAdam(ops.OperatorAdam):
    """An Adam op on Ascend's fused operator."""

    def __init__(self) -> None:
        self._operator = import_module("torch_npu").npu_apply_adam_w

    def update(
        self,
        master: torch.Tensor,
        gradient: torch.Tensor,
        mean: torch.Tensor,
        square: torch.Tensor,
        step: int,
        group: ops.AdamGroup,
    ) -> None:
        # The operator multiplies each power by its beta, so it takes those of the step before.
        powers = group.beta1 ** (step - 1), group.beta2 ** (step - 1)
        settings = group.lr, group.weight_decay, group.beta1, group.beta2, group.eps
        max_grad_norm, amsgrad, maximize = None, False, False
        self._operator(
            *powers,
            *settings,
            gradient,
            max_grad_norm,
            amsgrad,
            maximize,
            out=(master, mean, square),
        )


class AdamBuilder(ops.AdamBuilder):
    """The builder of `AscendAdam`."""

    def load_native(self) -> ops.AdamOp:
        if not hasattr(import_module("torch_npu"), "npu_apply_adam_w"):
            raise NotImplementedError("this torch_npu has no npu_apply_adam_w")
        return AscendAdam()


class NormBuilder(ops.NormBuilder):
    """The builder of the norm op, from torch's reductions."""

    def load_native(self) -> ops.NormOp:
        return ops.TorchNorm()
