"""Average a flat's worth of values over the ranks, at one bit for each."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from anyzero.hal.collectives import Handle
from anyzero.hal.ops import BlockFormat
from anyzero.zero.encoded.feedback import Feedback
from anyzero.zero.encoded.reduction import EncodedReduction
from anyzero.zero.params.flat import Flat
from anyzero.zero.plan.blocks import BLOCK_SIZE
from anyzero.zero.plan.encodings import ERRORS
from anyzero.zero.plan.layout import Layout, Segment

SIGNS = BlockFormat("sign", BLOCK_SIZE)


@dataclass
class PendingMean:
    """An average that has been started."""

    handle: Handle
    means: dict[str, torch.Tensor]

    def wait(self) -> dict[str, torch.Tensor]:
        """The means, by their parameters' names. They are the same on every rank."""
        self.handle.wait()
        return self.means


class SignAverage:
    """The average of tensors that are shaped like a flat's parameters, with its fed-back errors."""

    def __init__(self, flat: Flat) -> None:
        self._name, self._ranks = flat.name, flat.group.ranks.size
        self._layout = in_blocks(flat.layout, self._ranks)
        self._segments = {segment.name: segment for segment in self._layout.segments}
        transport, feedback = flat.context.transport, Feedback(ERRORS)
        self._reduction = EncodedReduction(
            transport, flat.group, self._layout.size, SIGNS, to_all=True, feedback=feedback
        )
        self.errors = self._reduction.errors
        pairs = [pair for segment in self._layout.segments for pair in _repeats_of(segment)]
        places = torch.tensor(pairs, dtype=torch.int64, device="cpu").view(-1, 2)
        self._padding, self._repeated = places.T.contiguous().to(transport.device)

    def start(self, terms: Iterable[tuple[str, torch.Tensor]]) -> PendingMean:
        """Every rank gives values for the same names. The others keep their errors."""
        whole = torch.zeros(self._layout.size, dtype=torch.float32, device=self._padding.device)
        views = {}
        for name, values in terms:
            views[name] = self._segments[name].view(whole)
            torch.mul(values.float(), 1 / self._ranks, out=views[name])
        whole.index_copy_(0, self._padding, whole.index_select(0, self._repeated))
        return PendingMean(self._reduction.start(f"the signs of {self._name}", whole, whole), views)


def in_blocks(layout: Layout, ranks: int) -> Layout:
    """The same parameters, each in blocks of its own."""
    return Layout(((s.name, s.shape) for s in layout.segments), ranks, BLOCK_SIZE)


def _repeats_of(segment: Segment) -> Iterator[tuple[int, int]]:
    """Each empty place in a short last block, with the place of the value that it is to repeat.

    Zeros there would pull the block's scale down, and a small parameter would lag far behind.
    """
    if length := (segment.stop - segment.start) % BLOCK_SIZE:
        first = segment.stop - length
        yield from ((first + index, first + index % length) for index in range(length, BLOCK_SIZE))
