"""Ops built on a vendor's fused operators, for devices that take no pointer kernels."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence

import torch
from torch.optim.adamw import adamw

from anyzero.hal.ops._torch_private import fused_adam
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
        segments = control.segments.within(chunk.offset, chunk.master.numel())
        for span, group_index, count in _runs(segments, steps):
            group = groups[group_index]
            master, mean, square = (t.view(-1)[span] for t in (chunk.master, *chunk.state))
            gradient = chunk.gradient.view(-1)[span].float() * control.scale.view(())
            if group.weight_decay and not group.decoupled:
                gradient.add_(master, alpha=group.weight_decay)
                group = group._replace(weight_decay=0.0)
            step = count if group.bias_correction else _SETTLED_STEP
            plain = group._replace(decoupled=True, bias_correction=True)
            self.update(master, gradient, mean, square, step, plain)
            if chunk.weights is not None:
                chunk.weights.view(-1)[span].copy_(master)


def _runs(
    segments: Iterable[tuple[int, slice, int]], steps: Sequence[int]
) -> list[tuple[slice, int, int]]:
    """(range, group, step count) to update. Neighbours that are alike share their launches."""
    runs: list[tuple[slice, int, int]] = []
    for index, span, group in segments:
        if steps[index] <= 0:
            continue
        start = span.start
        if runs and runs[-1][0].stop == start and runs[-1][1:] == (group, steps[index]):
            start = runs.pop()[0].start
        runs.append((slice(start, span.stop), group, steps[index]))
    return runs


class TorchFusedAdam(OperatorAdam):
    """An Adam op on the operator behind `torch.optim.AdamW(fused=True)`."""

    _honours_found_inf = False  # for a subclass with a constructor of its own

    def __init__(self, *, honours_found_inf: bool = False) -> None:
        """If the device's operator can skip by a flag on the device, the host never waits."""
        self._honours_found_inf = honours_found_inf

    @torch.no_grad()
    def run(self, chunk: Chunk, control: StepControl, groups: Sequence[AdamGroup]) -> None:
        if not self._honours_found_inf:
            super().run(chunk, control, groups)
            return
        is_idle = (control.steps.view(-1) <= 0) | control.skip.view(())
        counts, found_inf = control.steps.view(-1).float(), is_idle.float()
        gradient = chunk.gradient.view(-1) * control.scale.view(1)  # one dimension makes it fp32
        master, mean, square = (tensor.view(-1) for tensor in (chunk.master, *chunk.state))
        segments = list(control.segments.within(chunk.offset, len(master)))
        for index, span, group_index in segments:
            group = groups[group_index]
            count = counts[index] if group.bias_correction else counts.new_full((), _SETTLED_STEP)
            fused_adam(
                [master[span], gradient[span], mean[span], square[span]],
                count,
                decoupled=group.decoupled,
                lr=group.lr,
                beta1=group.beta1,
                beta2=group.beta2,
                weight_decay=group.weight_decay,
                eps=group.eps,
                found_inf=found_inf[index],
            )
        if chunk.weights is not None:
            weights, rounded = chunk.weights.view(-1), master.to(chunk.weights.dtype)
            for index, span, _ in segments:
                torch.where(is_idle[index], weights[span], rounded[span], out=weights[span])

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
