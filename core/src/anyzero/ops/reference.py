"""Each op in plain torch: the fallback on every device, and the oracle for every kernel."""

import math
from collections.abc import Sequence

import torch

from anyzero.ops.contracts import AdamGroup, AdamOp, Chunk, NormOp, StepControl

_PIECE = 1 << 22  # elements at a time, which bounds the temporaries


class ReferenceAdam(AdamOp):
    @torch.no_grad()
    def run(self, chunk: Chunk, control: StepControl, groups: Sequence[AdamGroup]) -> None:
        tensors = [tensor.view(-1) for tensor in (chunk.master, *chunk.state)]
        steps, scale = control.steps.view(-1), control.scale.view(())
        live = (steps > 0) & ~control.skip.view(())
        for index, span, group in control.segments.within(chunk.offset, chunk.master.numel()):
            for start in range(span.start, span.stop, _PIECE):
                piece = slice(start, min(start + _PIECE, span.stop))
                master, mean, square = (tensor[piece] for tensor in tensors)
                gradient = chunk.gradient.view(-1)[piece].float() * scale
                updated = _adam(master, mean, square, gradient, steps[index], groups[group])
                targets = list(zip((master, mean, square), updated, strict=True))
                if chunk.weights is not None:
                    weights = chunk.weights.view(-1)[piece]
                    targets.append((weights, updated[0].to(weights.dtype)))
                for old, new in targets:  # selecting, not branching, so the host never waits
                    torch.where(live[index], new, old, out=old)


def _adam(
    master: torch.Tensor,
    mean: torch.Tensor,
    square: torch.Tensor,
    gradient: torch.Tensor,
    step: torch.Tensor,
    group: AdamGroup,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    if group.weight_decay and group.decoupled:
        master = master * (1 - group.lr * group.weight_decay)
    elif group.weight_decay:
        gradient = gradient.add(master, alpha=group.weight_decay)
    mean = (mean * group.beta1).add_(gradient, alpha=1 - group.beta1)
    square = (square * group.beta2).addcmul_(gradient, gradient, value=1 - group.beta2)
    denominator = square.sqrt()
    if group.bias_correction:
        denominator.div_(_one_minus_power(group.beta2, step).sqrt())
    denominator.add_(group.eps)
    if group.bias_correction:
        denominator.mul_(_one_minus_power(group.beta1, step))
    return master.addcdiv(mean, denominator, value=-group.lr), mean, square


def _one_minus_power(beta: float, step: torch.Tensor) -> torch.Tensor:
    # 1 - beta**step loses half its digits in fp32, and not every device has fp64.
    return -torch.expm1(step.float() * (math.log(beta) if beta else -math.inf))


class ReferenceNorm(NormOp):
    @torch.no_grad()
    def run(self, values: torch.Tensor, totals: torch.Tensor) -> None:
        squares, non_finite = totals.view(-1)
        finite = torch.ones((), dtype=torch.bool, device=values.device)
        for piece in values.view(-1).split(_PIECE):
            squares += piece.float().square().sum()
            finite &= piece.isfinite().all()
        non_finite += ~finite
