"""A flat's gradient on this rank, before it is reduced."""

from collections.abc import Iterable

import torch

from anyzero.hal.collectives import Term
from anyzero.zero.params.buffer import WholeBuffer
from anyzero.zero.plan.layout import Layout


class LocalGradient:
    """What autograd has given this rank for a flat, and no reduction has taken yet.

    Each parameter's gradient is copied into the whole buffer, unless a reduction can read it
    where it is.
    """

    def __init__(self, layout: Layout, whole: WholeBuffer) -> None:
        self._segments, self._whole = layout.segments, whole
        self.copied: set[int] = set()
        self._held: dict[int, Term] = {}
        padding = list(layout.padding())
        self._padding = torch.tensor(padding, dtype=torch.int64, device=whole.tensor.device)

    def __bool__(self) -> bool:
        return bool(self.copied or self._held)

    def hold(self, position: int, gradient: torch.Tensor, factor: float) -> bool:
        """Keep the tensor itself, if it is the parameter's first and needs no converting."""
        is_first = position not in self._held and position not in self.copied
        if is_first and gradient.dtype == self._whole.dtype and _lies_in_memory(gradient):
            self._held[position] = Term(self._segments[position].start, gradient, factor)
            return True
        return False

    @torch.no_grad()
    def add(self, position: int, gradient: torch.Tensor, factor: float) -> None:
        if held := self._held.pop(position, None):
            self.add(position, held.values, held.factor)
        self._whole.allocate()
        view = self._whole.views[position]
        if position in self.copied:
            view.add_(gradient, alpha=factor)
        elif view.dtype == gradient.dtype:
            torch.mul(gradient, factor, out=view)
        else:
            view.copy_(gradient).mul_(factor)
        self.copied.add(position)

    def resume_from(self, part: slice) -> None:
        """Undo a reduction in place: one part kept on each rank leaves the sum as it is."""
        self._whole.tensor[: part.start].zero_()
        self._whole.tensor[part.stop :].zero_()
        self.copied.update(range(len(self._segments)))

    def restore(self, positions: set[int]) -> None:
        """The whole buffer has been given back the local gradients of those positions."""
        self.copied = set(positions)

    def take_terms(self) -> list[Term]:
        terms = self._held | {
            position: Term(self._segments[position].start, self._whole.views[position])
            for position in self.copied
        }
        self.clear()
        return [terms[position] for position in sorted(terms)]

    def take_whole(self) -> torch.Tensor:
        """The whole buffer, with zeros for what has no gradient. Nothing may be held."""
        self._whole.allocate()
        for position, view in enumerate(self._whole.views):
            if position not in self.copied:
                view.zero_()
        if len(self._padding):
            self._whole.tensor.index_fill_(0, self._padding, 0)
        self.clear()
        return self._whole.tensor

    def zero(self, positions: Iterable[int]) -> None:
        for position in positions:
            if self._held.pop(position, None) or position in self.copied:
                self._whole.allocate()
                self._whole.views[position].zero_()
                self.copied.add(position)

    def clear(self) -> None:
        self.copied.clear()
        self._held.clear()


def _lies_in_memory(gradient: torch.Tensor) -> bool:
    """Autograd also gives zeros with no memory, and negatives that are not yet worked out."""
    is_plain = type(gradient) is torch.Tensor and not gradient.is_neg()
    return is_plain and gradient.is_contiguous() and gradient.data_ptr() != 0
