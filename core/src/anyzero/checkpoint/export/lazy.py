"""Tensors whose values are read or worked out only as they are written, a chunk at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from anyzero.checkpoint.export.merging import Merger, Recipe
from anyzero.checkpoint.format.manifest import CHUNK_BYTES


class Lazy(ABC):
    """A tensor with no values in memory."""

    shape: torch.Size
    dtype: torch.dtype

    @abstractmethod
    def read(self, span: slice) -> torch.Tensor:
        """That range of the flattened tensor."""

    def contiguous(self) -> torch.Tensor:
        """Read all of it."""
        return self.read(slice(0, self.shape.numel())).view(self.shape)

    def chunks(self) -> Iterator[torch.Tensor]:
        """Its flat values in order, each valid until the next is asked for."""
        step, numel = CHUNK_BYTES // self.dtype.itemsize, self.shape.numel()
        return (
            self.read(slice(start, min(start + step, numel))) for start in range(0, numel, step)
        )


@dataclass(frozen=True)
class Range(Lazy):
    """Consecutive elements of another tensor, in a shape and a dtype of their own."""

    source: Lazy
    start: int
    shape: torch.Size
    dtype: torch.dtype

    def read(self, span: slice) -> torch.Tensor:
        shifted = slice(self.start + span.start, self.start + span.stop)
        return self.source.read(shifted).to(self.dtype)

    def chunks(self) -> Iterator[torch.Tensor]:
        if self.shape.numel() < self.source.shape.numel():
            return super().chunks()
        return (chunk.to(self.dtype) for chunk in self.source.chunks())


@dataclass(frozen=True)
class Joined(Lazy):
    """Several tensors end to end."""

    parts: Sequence[Lazy]
    shape: torch.Size
    dtype: torch.dtype

    def read(self, span: slice) -> torch.Tensor:
        values, offset = torch.empty(span.stop - span.start, dtype=self.dtype, device="cpu"), 0
        for part in self.parts:
            start, stop = max(span.start, offset), min(span.stop, offset + part.shape.numel())
            if start < stop:
                piece = part.read(slice(start - offset, stop - offset))
                values[start - span.start : stop - span.start] = piece
            offset += part.shape.numel()
        return values


@dataclass(frozen=True)
class Merged(Lazy):
    """A tensor with its adapters added."""

    base: Lazy
    recipe: Recipe
    read_factors: Callable[[Recipe], Mapping[str, torch.Tensor]]
    shape: torch.Size
    dtype: torch.dtype

    def read(self, span: slice) -> torch.Tensor:
        width = self.shape[1:].numel()
        rows = slice(span.start // width, -(-span.stop // width))
        values = self._merger().merged(rows).view(-1)[span.start - rows.start * width :]
        return values[: span.stop - span.start].to(self.dtype)

    def chunks(self) -> Iterator[torch.Tensor]:
        merger = self._merger()
        for rows in merger.blocks():
            yield merger.merged(rows).view(-1).to(self.dtype)

    def _merger(self) -> Merger:
        return Merger(self.recipe, self.shape, self._read_rows, self.read_factors(self.recipe))

    def _read_rows(self, rows: slice) -> torch.Tensor:
        width = self.shape[1:].numel()
        values = self.base.read(slice(rows.start * width, rows.stop * width))
        return values.view(-1, *self.shape[1:])


@dataclass(frozen=True)
class Computed(Lazy):
    """A tensor that can only be made whole."""

    compute: Callable[[], torch.Tensor]
    shape: torch.Size
    dtype: torch.dtype

    def read(self, span: slice) -> torch.Tensor:
        return self.compute().reshape(-1)[span].to(self.dtype)

    def chunks(self) -> Iterator[torch.Tensor]:
        for chunk in self.compute().reshape(-1).split(CHUNK_BYTES // self.dtype.itemsize):
            yield chunk.to(self.dtype, copy=True)  # a view would keep all of it, in the writer
