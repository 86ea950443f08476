"""How one parameter is divided over a mesh, and what follows for its gradient."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations, product
from typing import NamedTuple

import torch

from anyzero.errors import ConfigError
from anyzero.mesh.axes import AXES, DATA_AXES, EXPERT_GRID, SHARD_AXES, MeshShape


@dataclass(frozen=True, kw_only=True)
class ParamSpec:
    """What this rank's parameter, or buffer, is of the unsplit model's.

    One that has no spec is whole and the same on every rank, and so is one with the default spec.
    """

    split_over: Sequence[str] = ()
    """The axes along which ranks hold different boxes of the tensor."""
    shape: Sequence[int] | None = None
    """The unsplit tensor's. One that is split must give it."""
    offsets: Sequence[int] | None = None
    """Where this rank's box begins, in each dimension. A split one needs these, or `ranges`."""
    sum_over: Sequence[str] = ()
    """The axes along which ranks hold the same values, but each gets only a part of the gradient.

    Gradients are always summed over the data and sequence axes, unless those split the tensor.
    """
    divisor: float | None = None
    """What the summed gradient is divided by. By default it is the size of the data axes."""
    ranges: Sequence[Sequence[range]] | None = None
    """For each dimension, the runs of indices that this rank's tensor holds, end to end.

    A fused projection has several runs. A rank that holds nothing of the tensor has none.
    """


class Distribution(NamedTuple):
    """The part of a spec that is the same on every rank. The parameters of a flat share one."""

    split_axes: tuple[str, ...]
    sum_axes: tuple[str, ...]
    divisor: float

    @staticmethod
    def of(spec: ParamSpec, mesh: MeshShape) -> "Distribution":
        split_axes, summed = mesh.axes_named(spec.split_over), mesh.axes_named(spec.sum_over)
        if both := [axis for axis in summed if axis in split_axes]:
            raise ConfigError(
                f"It is both split and summed over {both[0]}, but different boxes cannot be added."
            )
        if "ep" in split_axes and (mixed := [a for a in split_axes if a in SHARD_AXES]):
            raise ConfigError(f"It is split over both ep and {mixed[0]}, which share their ranks.")
        if "ep" in summed:
            raise ConfigError("Leave ep out of sum_over. Its ranks are those of the data axes.")
        divisor = mesh.size_of(DATA_AXES) if spec.divisor is None else spec.divisor
        if not 0 < divisor < math.inf:
            raise ConfigError(f"Its divisor is {divisor}. Give a positive number.")
        return Distribution(split_axes, tuple(a for a in summed if a not in SHARD_AXES), divisor)

    @property
    def shard_axes(self) -> tuple[str, ...]:
        """ZeRO shards the box over these, and sums its gradient over them."""
        if "ep" in self.split_axes:
            return ("expert_dp",)
        return tuple(axis for axis in SHARD_AXES if axis not in self.split_axes)

    def partition_axes(self, replicates_weights: bool) -> tuple[str, ...]:
        """Ranks along these keep one copy of the box's weights between them."""
        replicated = ["dp_replicate"] if replicates_weights else []
        return tuple(axis for axis in self.shard_axes if axis not in replicated)

    @property
    def copy_axes(self) -> tuple[str, ...]:
        """Ranks along these have the same box."""
        grid = EXPERT_GRID if "ep" in self.split_axes else AXES
        return tuple(axis for axis in grid if axis not in self.split_axes)

    @property
    def duplicate_axes(self) -> tuple[str, ...]:
        """Ranks along these have even the same shard of it, so the norm counts only the first."""
        return tuple(axis for axis in self.copy_axes if axis not in self.shard_axes)


class Piece(NamedTuple):
    """A part of a box that has one run in each dimension, as an index into each tensor."""

    in_unsplit: tuple[slice, ...]
    in_local: tuple[slice, ...]


class Box(NamedTuple):
    """The part of an unsplit tensor that one rank holds: some runs of each dimension's indices."""

    ranges: tuple[tuple[range, ...], ...]

    @staticmethod
    def of(ranges: Sequence[Sequence[range]]) -> "Box":
        """The box with those runs. Empty ones are dropped, and neighbours are joined."""
        return Box(tuple(_joined(runs) for runs in ranges))

    @staticmethod
    def at(offsets: Sequence[int], sizes: Sequence[int]) -> "Box":
        return Box.of([[range(at, at + size)] for at, size in zip(offsets, sizes, strict=True)])

    @staticmethod
    def whole(shape: Sequence[int]) -> "Box":
        return Box.at([0] * len(shape), shape)

    @staticmethod
    def nothing(shape: Sequence[int]) -> "Box":
        """It keeps the number of dimensions, but for a scalar, which cannot be empty with none."""
        return Box(((),) * max(len(shape), 1))

    @staticmethod
    def from_json(pairs: Sequence[Sequence[Sequence[int]]]) -> "Box":
        return Box.of([[range(*pair) for pair in runs] for runs in pairs])

    def to_json(self) -> list[list[list[int]]]:
        return [[[run.start, run.stop] for run in runs] for runs in self.ranges]

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape of the rank's own tensor."""
        return tuple(sum(map(len, runs)) for runs in self.ranges)

    @property
    def is_empty(self) -> bool:
        return not all(self.ranges)

    def pieces(self) -> Iterator[Piece]:
        dimensions = [
            [
                (slice(run.start, run.stop), slice(end - len(run), end))
                for run, end in zip(runs, accumulate(map(len, runs)), strict=True)
            ]
            for runs in self.ranges
        ]
        for choice in product(*dimensions):
            yield Piece(tuple(pair[0] for pair in choice), tuple(pair[1] for pair in choice))

    def take(self, unsplit: torch.Tensor) -> torch.Tensor:
        """A new tensor with this box's values."""
        local = unsplit.new_empty(self.sizes)
        for piece in self.pieces():
            local[piece.in_local] = unsplit[piece.in_unsplit]
        return local

    def put(self, unsplit: torch.Tensor, local: torch.Tensor) -> None:
        """Write this box's values into the unsplit tensor."""
        for piece in self.pieces():
            unsplit[piece.in_unsplit] = local[piece.in_local]

    def overlaps(self, other: "Box") -> bool:
        return not (self.is_empty or other.is_empty) and all(
            any(_overlap(a, b) for a, b in product(ours, theirs))
            for ours, theirs in zip(self.ranges, other.ranges, strict=True)
        )

    def check(self, shape: Sequence[int]) -> None:
        """Raise unless it is a part of a tensor of that shape."""
        if self == Box.nothing(shape):
            return
        if len(self.ranges) != len(shape):
            raise ConfigError(f"Its box {self} must have {len(shape)} dimensions.")
        for runs, size in zip(self.ranges, shape, strict=True):
            if any(run.start < 0 or run.stop > size for run in runs):
                raise ConfigError(f"Its box {self} does not lie within the shape {tuple(shape)}.")
            if any(_overlap(a, b) for a, b in combinations(runs, 2)):
                raise ConfigError(f"Its box {self} has some indices twice.")

    def __str__(self) -> str:
        runs = (" and ".join(f"{r.start}:{r.stop}" for r in runs) for runs in self.ranges)
        return f"[{', '.join(text or '0:0' for text in runs)}]"


class Split(NamedTuple):
    """A tensor that is split: its unsplit shape, and the box of each rank of the job."""

    shape: tuple[int, ...]
    boxes: list[Box]

    def check(self, distribution: Distribution, mesh: MeshShape) -> None:
        """Raise unless the boxes make up the tensor exactly, and its copies have the same box."""
        for first, *copies in mesh.groups_along(distribution.copy_axes):
            for rank in copies:
                if self.boxes[rank] != self.boxes[first]:
                    raise ConfigError(
                        f"Rank {first} has {self.boxes[first]} of it and rank {rank} has "
                        f"{self.boxes[rank]}, although split_over names no axis between them."
                    )
        boxes = [self.boxes[rank] for rank in mesh.groups_along(distribution.split_axes)[0]]
        is_filled = sum(math.prod(box.sizes) for box in boxes) == math.prod(self.shape)
        held = [box for box in boxes if not box.is_empty]
        if not is_filled or any(a.overlaps(b) for a, b in combinations(held, 2)):
            raise ConfigError(
                f"Its boxes are {', '.join(map(str, boxes))}, which must fill the shape "
                f"{self.shape} without overlapping."
            )


def _joined(runs: Sequence[range]) -> tuple[range, ...]:
    joined: list[range] = []
    for run in runs:
        if not isinstance(run, range) or run.step != 1:
            raise ConfigError(f"Its ranges have {run!r}. Give each run as range(start, stop).")
        if joined and run and joined[-1].stop == run.start:
            joined[-1] = range(joined[-1].start, run.stop)
        elif run:
            joined.append(run)
    return tuple(joined)


def _overlap(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)
