"""Count the bytes that a micro-batch keeps alive, by playing its trace back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import nn

from anyzero.tools.plan.trace import EndOfForward, Size, Source, Trace


@dataclass(frozen=True)
class Batch:
    """One rank's micro-batch of tokens, and whether each block's forward is run again for it."""

    size: int
    length: int
    recomputes: bool = False

    def __str__(self) -> str:
        manner = "with" if self.recomputes else "without"
        return f"{self.size:,} x {self.length:,} tokens on each rank, {manner} recomputation"


Activations = Mapping[torch.Tensor, int]
"""For each trained parameter, the most bytes alive between the previous gradient and its own.

They include temporaries, and a gradient until autograd hands it over. The first has forward's too.
"""


@dataclass
class LiveBytes:
    """What one micro-batch has alive, in the course of its forward and backward."""

    by_gradient: dict[torch.Tensor, int] = field(default_factory=dict)
    """As `Activations`."""
    before: dict[nn.Module, float] = field(default_factory=dict)
    """As each module's forward first begins, in the order in which they do."""
    peaks: dict[nn.Module, float] = field(default_factory=dict)
    """The most, while each module is at work."""
    kept: float = 0
    """Between forward and backward."""


def play_back(
    trace: Trace, samples: int, share_of: Callable[[Source], float] | None = None
) -> LiveBytes:
    """`share_of` gives the part of a tensor that the rank has, if the model is split."""

    @cache
    def factor_of(source: Source) -> float:
        return (samples if source.is_per_sample else 1) * (share_of(source) if share_of else 1)

    found, module = LiveBytes(), None
    live = since_gradient = since_module = 0.0
    for event in trace.events:
        moment = live
        if isinstance(event, Size):
            moment = live = live + event.nbytes * factor_of(event.source)
        elif isinstance(event, EndOfForward):
            found.kept = live
            if event.logits and share_of:
                moment += _to_gather(event.logits, samples, share_of)
        elif isinstance(event, nn.Module):
            found.before.setdefault(module := event, live)
            since_module = found.peaks.setdefault(module, live)
        else:
            found.by_gradient[event], since_gradient = round(since_gradient), live
        if moment > since_gradient:
            since_gradient = moment
        if moment > since_module and module is not None:
            found.peaks[module] = since_module = moment
    return found


def _to_gather(logits: Size, samples: int, share_of: Callable[[Source], float]) -> float:
    """A model whose head is split returns whole logits. It receives them, and then joins them."""
    of_whole_features = share_of(logits.source._replace(dim=None))
    is_split = share_of(logits.source) < of_whole_features
    return 2 * logits.nbytes * samples * of_whole_features if is_split else 0
