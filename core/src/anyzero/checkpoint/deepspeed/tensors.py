"""Tensors whose values lie in several of DeepSpeed's files, and are read a span at a time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import torch

from anyzero.checkpoint.format import boxes
from anyzero.checkpoint.format.ranges import TensorRange

_COMPARED_AT_ONCE = 1 << 20


class Values(Protocol):
    """A tensor that is not in memory as a whole."""

    shape: torch.Size
    dtype: torch.dtype

    def read(self, span: slice) -> torch.Tensor:
        """Some elements of the flattened tensor."""


class Scattered:
    """A flattened tensor that is some 1-D tensors end to end, from an offset on."""

    def __init__(
        self, shape: Sequence[int], flats: Sequence[torch.Tensor], offset: int = 0
    ) -> None:
        # `torch.Size` refuses a string, which a number would multiply.
        self.shape, self.dtype = torch.Size(shape), flats[0].dtype
        self._flats, self._offset = flats, offset
        if min([offset, *self.shape]) < 0 or offset + numel(self) > sum(map(len, flats)):
            raise ValueError(f"its files hold too few values for a tensor of shape {list(shape)}")

    @staticmethod
    def of(tensor: torch.Tensor) -> "Scattered":
        return Scattered(tensor.shape, [tensor.reshape(-1)])

    def read(self, span: slice) -> torch.Tensor:
        start, stop, found = self._offset + span.start, self._offset + span.stop, []
        for flat in self._flats:
            found.append(flat[max(0, start) : max(0, stop)])
            start, stop = start - len(flat), stop - len(flat)
        return torch.cat(found)


class Block(NamedTuple):
    """A block of a joined tensor, and where one of its sources has that."""

    corner: Sequence[int]
    sizes: Sequence[int]
    source: int
    offset: int
    strides: Sequence[int]
    """With `offset`, they view the flattened source as `torch.as_strided` would."""

    @property
    def box(self) -> boxes.Runs:
        pairs = zip(self.corner, self.sizes, strict=True)
        return tuple((range(start, start + size),) for start, size in pairs)


class Joined:
    """A tensor that is made up of blocks of others."""

    def __init__(
        self, shape: Sequence[int], blocks: Sequence[Block], sources: Sequence[Values]
    ) -> None:
        self.shape, self.dtype, self._sources = torch.Size(shape), sources[0].dtype, sources
        self._blocks = [(block, block.box) for block in blocks if all(block.sizes)]
        if any(source.dtype != self.dtype for source in sources):
            raise ValueError("the parts of a tensor differ in dtype")
        if not boxes.make_up((box for _, box in self._blocks), self.shape):
            raise ValueError(f"the parts of a tensor do not make up its shape {list(shape)}")
        if numel(self) > sum(map(numel, sources)) or not all(map(self._fits, blocks)):
            raise ValueError(f"the parts of a tensor of shape {list(shape)} are too small")

    def _fits(self, block: Block) -> bool:
        end = block.offset + _extent(block.sizes, block.strides)
        is_forwards = min([block.offset, *block.sizes, *block.strides]) >= 0
        return is_forwards and (not all(block.sizes) or end <= numel(self._sources[block.source]))

    def read(self, span: slice) -> torch.Tensor:
        values = torch.empty(span.stop - span.start, dtype=self.dtype, device="cpu")
        whole, strides = boxes.whole(self.shape), strides_of(self.shape)
        for block, box in self._blocks:
            all_of_it = slice(0, math.prod(block.sizes))
            for sizes, there, here in boxes.copies(box, all_of_it, whole, span):
                start = block.offset + _dot(index_of(there, block.sizes), block.strides)
                needed = slice(start, start + _extent(sizes, block.strides))
                found = self._sources[block.source].read(needed).as_strided(sizes, block.strides)
                values.as_strided(sizes, strides, here - span.start).copy_(found)
        return values


class Reshaped:
    """The same elements in the same order, under another shape."""

    def __init__(self, values: Values, shape: Sequence[int]) -> None:
        self.shape, self.dtype, self._values = torch.Size(shape), values.dtype, values

    def read(self, span: slice) -> torch.Tensor:
        return self._values.read(span)


@dataclass(frozen=True)
class Saved:
    """A parameter or a buffer that DeepSpeed saved, with its optimizer state."""

    weights: Values
    group: int | None = None
    """The optimizer's group that trained it, if any did."""
    shaped: Mapping[str, Values] = field(default_factory=dict)
    plain: Mapping[str, Any] = field(default_factory=dict)
    is_buffer: bool = False


def rearranged(parts: Sequence[Saved], shape: Sequence[int], blocks: Sequence[Block]) -> Saved:
    """One parameter from blocks of others. Its optimizer state is put together in the same way."""
    # A rank may have had nothing of it, and DeepSpeed does not train an empty tensor.
    first = max(parts, key=lambda part: numel(part.weights))
    parts = [part if numel(part.weights) else first for part in parts]
    if any((p.group, p.shaped.keys()) != (first.group, first.shaped.keys()) for p in parts):
        raise ValueError("the parts of a parameter were not trained alike")
    if any(isinstance(value, torch.Tensor) and value.numel() > 1 for value in first.plain.values()):
        raise ValueError("a split parameter has optimizer state of another shape than its own")
    shaped = {key: Joined(shape, blocks, [p.shaped[key] for p in parts]) for key in first.shaped}
    weights = Joined(shape, blocks, [part.weights for part in parts])
    return replace(first, weights=weights, shaped=shaped)


def reshaped(saved: Saved, shape: Sequence[int]) -> Saved:
    shaped = {key: Reshaped(values, shape) for key, values in saved.shaped.items()}
    return replace(saved, weights=Reshaped(saved.weights, shape), shaped=shaped)


def numel(values: Values) -> int:
    return math.prod(values.shape)


def strides_of(shape: Sequence[int]) -> list[int]:
    return boxes.strides_of(boxes.whole(shape))


def index_of(position: int, shape: Sequence[int]) -> list[int]:
    """The index of an element of the flattened tensor."""
    return [position // stride % n for stride, n in zip(strides_of(shape), shape, strict=True)]


def spans_of(values: Values) -> list[slice]:
    count, step = numel(values), _COMPARED_AT_ONCE
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def are_equal(one: Values, other: Values) -> bool:
    """Whether they have the same bits, once `one` is rounded to the dtype of `other`."""
    return one.shape == other.shape and all(
        torch.equal(_bits(one.read(span).to(other.dtype)), _bits(other.read(span)))
        for span in [slice(0, min(numel(one), 64)), *spans_of(one)]  # most differ at once
    )


def in_memory(values: Values) -> torch.Tensor:
    return values.read(slice(0, numel(values))).view(values.shape)


def as_range(name: str, values: Values) -> TensorRange:
    return TensorRange(name, values.dtype, values.shape, 0, numel(values), values.read)


def _bits(flat: torch.Tensor) -> torch.Tensor:
    return flat.view(torch.uint8)


def _dot(index: Sequence[int], strides: Sequence[int]) -> int:
    return sum(i * stride for i, stride in zip(index, strides, strict=True))


def _extent(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a block's first to its last."""
    return 1 + _dot([size - 1 for size in sizes], strides)
