"""A flat's gradient on this rank, before it is reduced."""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

import torch

from anyzero._torch_private import add_each, copy_each, multiply_each, zero_each
from anyzero.hal.collectives import Term
from anyzero.zero.params.buffer import WholeBuffer
from anyzero.zero.plan.layout import Layout

_Batch = dict[int, torch.Tensor]
"""Gradients of one dtype that share a factor, by position."""


class LocalGradient:
    """What autograd has given this rank for a flat, and no reduction has taken yet.

    A parameter's gradient is `copied` into the whole buffer, or autograd's own tensor is held: for
    a reduction that reads it where it is, or to be copied together with the others. A held tensor
    may share its memory with any other, so it is never written to.
    """

    def __init__(self, layout: Layout, whole: WholeBuffer) -> None:
        self._segments, self._whole = layout.segments, whole
        self.copied: set[int] = set()
        self.held: dict[int, tuple[torch.Tensor, float]] = {}
        """Each tensor with its factor."""
        self._as_tensor = lru_cache(maxsize=1)(_as_tensor)
        padding = list(layout.padding())
        self._padding = torch.tensor(padding, dtype=torch.int64, device=whole.tensor.device)

    def __bool__(self) -> bool:
        return bool(self.held or self.copied)

    def can_be_term(self, position: int, gradient: torch.Tensor) -> bool:
        """Whether a reduction could read it where it is, with nothing to add or convert first."""
        return position not in self.copied and gradient.dtype == self._whole.dtype

    def hold(self, position: int, gradient: torch.Tensor, factor: float) -> bool:
        """Keep the tensor itself, unless it is of a subclass or the parameter has one already."""
        if position in self.held or type(gradient) is not torch.Tensor:
            return False
        self.held[position] = gradient, factor
        return True

    def add(self, position: int, gradient: torch.Tensor, factor: float) -> None:
        """Add it to the whole buffer now. It must not require grad."""
        if position in self.held:
            self.copy_held()
        self._whole.allocate()
        view = self._whole.views[position]
        if position in self.copied:
            view.add_(gradient, alpha=factor)
        elif view.dtype == gradient.dtype:
            torch.mul(gradient, self._as_tensor(factor, view.dtype), out=view)
        else:
            view.copy_(gradient).mul_(factor)
        self.copied.add(position)

    def add_product(
        self, position: int, left: torch.Tensor, right: torch.Tensor, factor: float
    ) -> None:
        """Add `left @ right` to the whole buffer, which has its memory already."""
        if position in self.held:
            self.copy_held()
        kept = int(position in self.copied)
        self._whole.views[position].addmm_(left, right, beta=kept, alpha=factor)
        self.copied.add(position)

    def copy_held(self) -> None:
        """Add what is held to the whole buffer, in a few launches however much that is."""
        batches = defaultdict[tuple[float, torch.dtype, bool], _Batch](dict)
        for position, (gradient, factor) in self.held.items():
            batches[factor, gradient.dtype, position in self.copied][position] = gradient
        if batches:
            self._whole.allocate()
        self.held.clear()
        for (factor, dtype, accumulates), batch in batches.items():
            if len(batch) == 1:
                self.add(*batch.popitem(), factor)
            elif accumulates:
                self._accumulate(batch, dtype, factor)
            else:
                self._fill(batch, factor)

    def resume_from(self, part: slice) -> None:
        """Undo a reduction in place: one part kept on each rank leaves the sum as it is."""
        self._whole.tensor[: part.start].zero_()
        self._whole.tensor[part.stop :].zero_()
        self.copied.update(range(len(self._segments)))

    def restore(self, positions: set[int]) -> None:
        """The whole buffer has been given back the local gradients of those positions."""
        self.copied = set(positions)

    def take_terms(self) -> list[Term]:
        """The gradients in order, each where it lies. What is held must pass `can_be_term`."""
        for position in [p for p, held in self.held.items() if not _lies_in_memory(held[0])]:
            self.add(position, *self.held.pop(position))
        terms = self.held | {position: (self._whole.views[position], 1) for position in self.copied}
        self.clear()
        return [Term(self._segments[p].start, *terms[p]) for p in sorted(terms)]

    def take_whole(self) -> torch.Tensor:
        """The whole buffer, with zeros for what has no gradient."""
        self.copy_held()
        self._whole.allocate()
        if len(self.copied) < len(self._segments):
            zero_each(self._views(p for p in range(len(self._segments)) if p not in self.copied))
        if self._padding.numel():
            self._whole.tensor.index_fill_(0, self._padding, 0)
        self.clear()
        return self._whole.tensor

    def zero(self, positions: Iterable[int]) -> None:
        """Nothing may be held."""
        if views := self._views(self.copied.intersection(positions)):
            zero_each(views)

    def clear(self) -> None:
        self.copied.clear()
        self.held.clear()

    def _views(self, positions: Iterable[int]) -> list[torch.Tensor]:
        return [self._whole.views[position] for position in positions]

    def _fill(self, batch: _Batch, factor: float) -> None:
        copy_each(views := self._views(batch), list(batch.values()))
        if factor != 1:
            multiply_each(views, factor)
        self.copied.update(batch)

    def _accumulate(self, batch: _Batch, dtype: torch.dtype, factor: float) -> None:
        if dtype == self._whole.dtype:
            add_each(self._views(batch), list(batch.values()), alpha=factor)
            return
        # To add lists of different dtypes, torch would launch a kernel for each tensor.
        staged = torch.zeros_like(self._whole.tensor, dtype=dtype)
        copy_each([self._segments[p].view(staged) for p in batch], list(batch.values()))
        self._whole.tensor.add_(staged, alpha=factor)


@torch.inference_mode(False)
def _as_tensor(factor: float, dtype: torch.dtype) -> torch.Tensor:
    """torch takes longer to wrap and convert a number than to multiply a small gradient by it."""
    return torch.tensor(factor, dtype=torch.promote_types(dtype, torch.float32), device="cpu")


def _lies_in_memory(gradient: torch.Tensor) -> bool:
    """Autograd also gives zeros with no memory, and negatives that are not yet worked out."""
    return not gradient.is_neg() and gradient.is_contiguous() and gradient.data_ptr() != 0
