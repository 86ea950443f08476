"""Ops built on a vendor's fused operators, for devices that take no pointer kernels."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch.optim.adamw import adamw

from anyzero.hal.ops.interface import AdamGroup, AdamOp, Chunk, NormOp, StepControl

_SETTLED_STEP = 1 << 24  # so late that the bias corrections are 1, and still exact in fp32


class OperatorAdam(AdamOp):
    """An Adam op that needs only `update`, a plain AdamW step on fp32 tensors.

    A vendor's operators take step counts as numbers, and not all honour a skip flag, so each call
    waits for the device once.
    """

    @abstractmethod
    def update(
        self,
        master: torch.Tensor,
        gradient: torch.Tensor,
        mean: torch.Tensor,
        square: torch.Tensor,
        step: int,
        group: AdamGroup,
    ) -> None:
        """torch's AdamW step number `step`, in place. The decay is decoupled, and may be 0."""

    @torch.no_grad()
    def run(self, chunk: Chunk, control: StepControl, groups: Sequence[AdamGroup]) -> None:
        steps = (control.steps.view(-1) * ~control.skip.view(())).tolist()
        for index, span, group_index in control.segments.within(chunk.offset, chunk.master.numel()):
            if steps[index] <= 0:
                continue
            group = groups[group_index]
            master, mean, square = (t.view(-1)[span] for t in (chunk.master, *chunk.state))
            gradient = chunk.gradient.view(-1)[span].float() * control.scale.view(())
            if group.weight_decay and not group.decoupled:
                gradient.add_(master, alpha=group.weight_decay)
                group = group._replace(weight_decay=0.0)
            step = steps[index] if group.bias_correction else _SETTLED_STEP
            plain = group._replace(decoupled=True, bias_correction=True)
            self.update(master, gradient, mean, square, step, plain)
            if chunk.weights is not None:
                chunk.weights.view(-1)[span].copy_(master)


class TorchFusedAdam(OperatorAdam):
    """An Adam op on the operator behind `torch.optim.AdamW(fused=True)`."""

    def update(
        self,
        master: torch.Tensor,
        gradient: torch.Tensor,
        mean: torch.Tensor,
        square: torch.Tensor,
        step: int,
        group: AdamGroup,
    ) -> None:
        adamw(
            [master],
            [gradient],
            [mean],
            [square],
            [],
            [master.new_full((), step - 1)],
            fused=True,
            amsgrad=False,
            beta1=group.beta1,
            beta2=group.beta2,
            lr=group.lr,
            weight_decay=group.weight_decay,
            eps=group.eps,
            maximize=False,
        )


class TorchNorm(NormOp):
    """A norm op on two of torch's reductions. Unlike the reference, it makes no fp32 copy."""

    @torch.no_grad()
    def run(self, values: torch.Tensor, totals: torch.Tensor) -> None:
        if values.numel():
            squares, non_finite = totals.view(-1)
            squares += torch.linalg.vector_norm(values, dtype=torch.float32).square()
            # The norm cannot tell, because it may only have overflowed.
            non_finite += ~torch.stack(torch.aminmax(values)).isfinite().all()
