"""Each op in plain torch: the fallback on every device, and the oracle for every kernel."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from anyzero.hal.ops.interface import (
    AdagradGroup,
    AdagradOp,
    AdamGroup,
    AdamOp,
    Chunk,
    GroupT,
    LionGroup,
    LionOp,
    NormOp,
    SgdGroup,
    SgdOp,
    StepControl,
    StepOp,
)

PIECE = 1 << 22  # elements at a time, which bounds the temporaries


class _ReferenceStep(StepOp[GroupT]):
    """The base of the steps in plain torch. A subclass gives only the arithmetic."""

    @abstractmethod
    def updated(
        self, master: Tensor, state: list[Tensor], gradient: Tensor, step: Tensor, group: GroupT
    ) -> list[Tensor]:
        """The new master, and then the new state, if it changes. It writes to no argument."""

    @torch.no_grad()
    def run(self, chunk: Chunk, control: StepControl, groups: Sequence[GroupT]) -> None:
        tensors = [tensor.view(-1) for tensor in (chunk.master, *chunk.state)]
        steps, scale = control.steps.view(-1), control.scale.view(())
        live = (steps > 0) & ~control.skip.view(())
        for index, span, group in control.segments.within(chunk.offset, chunk.master.numel()):
            for start in range(span.start, span.stop, PIECE):
                piece = slice(start, min(start + PIECE, span.stop))
                master, *state = (tensor[piece] for tensor in tensors)
                gradient = chunk.gradient.view(-1)[piece].float() * scale
                updated = self.updated(master, state, gradient, steps[index], groups[group])
                targets = list(zip((master, *state), updated, strict=False))
                if chunk.weights is not None:
                    weights = chunk.weights.view(-1)[piece]
                    targets.append((weights, updated[0].to(weights.dtype)))
                for old, new in targets:  # selecting, not branching, so the host never waits
                    torch.where(live[index], new, old, out=old)


class ReferenceAdam(_ReferenceStep[AdamGroup], AdamOp):
    """Adam's step in plain torch."""

    def updated(
        self, master: Tensor, state: list[Tensor], gradient: Tensor, step: Tensor, group: AdamGroup
    ) -> list[Tensor]:
        if group.decoupled:
            master = master * (1 - group.lr * group.weight_decay)
        else:
            gradient = _with_l2(gradient, master, group.weight_decay)
        mean = _blend(state[0], gradient, group.beta1)
        square = (state[1] * group.beta2).addcmul_(gradient, gradient, value=1 - group.beta2)
        denominator = square.sqrt()
        if group.bias_correction:
            denominator.div_(_one_minus_power(group.beta2, step).sqrt())
        denominator.add_(group.eps)
        if group.bias_correction:
            denominator.mul_(_one_minus_power(group.beta1, step))
        return [master.addcdiv(mean, denominator, value=-group.lr), mean, square]


class ReferenceLion(_ReferenceStep[LionGroup], LionOp):
    """Lion's step in plain torch."""

    def updated(
        self, master: Tensor, state: list[Tensor], gradient: Tensor, step: Tensor, group: LionGroup
    ) -> list[Tensor]:
        direction = _blend(state[0], gradient, group.beta1).sign_()
        master = (master * (1 - group.lr * group.weight_decay)).sub_(direction, alpha=group.lr)
        return [master, _blend(state[0], gradient, group.beta2)]


class ReferenceAdagrad(_ReferenceStep[AdagradGroup], AdagradOp):
    """Adagrad's step in plain torch."""

    def updated(
        self,
        master: Tensor,
        state: list[Tensor],
        gradient: Tensor,
        step: Tensor,
        group: AdagradGroup,
    ) -> list[Tensor]:
        gradient = _with_l2(gradient, master, group.weight_decay)
        total = state[0].addcmul(gradient, gradient)
        denominator = total.sqrt().add_(group.eps).mul_(1 + (step.float() - 1) * group.lr_decay)
        return [master.addcdiv(gradient, denominator, value=-group.lr), total]


class ReferenceSgd(_ReferenceStep[SgdGroup], SgdOp):
    """SGD's step in plain torch."""

    def updated(
        self, master: Tensor, state: list[Tensor], gradient: Tensor, step: Tensor, group: SgdGroup
    ) -> list[Tensor]:
        gradient = _with_l2(gradient, master, group.weight_decay)
        if not group.momentum:
            return [master.sub(gradient, alpha=group.lr)]
        buffer = (state[0] * group.momentum).add_(gradient, alpha=1 - group.dampening)
        buffer = torch.where(step == 1, gradient, buffer)
        direction = gradient.add(buffer, alpha=group.momentum) if group.nesterov else buffer
        return [master.sub(direction, alpha=group.lr), buffer]


def _with_l2(gradient: Tensor, master: Tensor, weight_decay: float) -> Tensor:
    return gradient.add(master, alpha=weight_decay) if weight_decay else gradient


def _blend(mean: Tensor, gradient: Tensor, beta: float) -> Tensor:
    return (mean * beta).add_(gradient, alpha=1 - beta)


def _one_minus_power(beta: float, step: Tensor) -> Tensor:
    # 1 - beta**step loses half its digits in fp32, and not every device has fp64.
    return -torch.expm1(step.float() * (math.log(beta) if beta else -math.inf))


class ReferenceNorm(NormOp):
    """The norm op in plain torch."""

    @torch.no_grad()
    def run(self, values: Tensor, totals: Tensor) -> None:
        squares, non_finite = totals.view(-1)
        finite = torch.ones((), dtype=torch.bool, device=values.device)
        for piece in values.view(-1).split(PIECE):
            squares += piece.float().square().sum()
            finite &= piece.isfinite().all()
        non_finite += ~finite
