"""How one parameter is divided over a mesh, and what follows for its gradient."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

from anyzero.errors import ConfigError
from anyzero.mesh.axes import AXES, DATA_AXES, SHARD_AXES, MeshShape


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
    """Where this rank's box begins, in each dimension. One that is split must give them."""
    sum_over: Sequence[str] = ()
    """The axes along which ranks hold the same values, but each gets only a part of the gradient.

    Gradients are always summed over the data and sequence axes, unless those split the tensor.
    """
    divisor: float | None = None
    """What the summed gradient is divided by. By default it is the size of the data axes."""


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
        divisor = mesh.size_of(DATA_AXES) if spec.divisor is None else spec.divisor
        if not 0 < divisor < math.inf:
            raise ConfigError(f"Its divisor is {divisor}. Give a positive number.")
        return Distribution(split_axes, tuple(a for a in summed if a not in SHARD_AXES), divisor)

    @property
    def shard_axes(self) -> tuple[str, ...]:
        """ZeRO shards the box over these, and sums its gradient over them."""
        return tuple(axis for axis in SHARD_AXES if axis not in self.split_axes)

    def partition_axes(self, replicates_weights: bool) -> tuple[str, ...]:
        """Ranks along these keep one copy of the box's weights between them."""
        replicated = ["dp_replicate"] if replicates_weights else []
        return tuple(axis for axis in self.shard_axes if axis not in replicated)

    @property
    def copy_axes(self) -> tuple[str, ...]:
        """Ranks along these have the same box."""
        return tuple(axis for axis in AXES if axis not in self.split_axes)

    @property
    def duplicate_axes(self) -> tuple[str, ...]:
        """Ranks along these have even the same shard of it, so the norm counts only the first."""
        return tuple(axis for axis in self.copy_axes if axis not in SHARD_AXES)


class Box(NamedTuple):
    """The part of an unsplit tensor that one rank holds."""

    offsets: Sequence[int]
    sizes: Sequence[int]

    @property
    def slices(self) -> tuple[slice, ...]:
        """What to index the unsplit tensor with."""
        return tuple(slice(at, at + size) for at, size in zip(*self, strict=True))

    def overlaps(self, other: "Box") -> bool:
        ranges = zip(self.slices, other.slices, strict=True)
        return all(max(a.start, b.start) < min(a.stop, b.stop) for a, b in ranges)

    def __str__(self) -> str:
        return f"[{', '.join(f'{part.start}:{part.stop}' for part in self.slices)}]"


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
        if not is_filled or any(a.overlaps(b) for a, b in combinations(boxes, 2)):
            raise ConfigError(
                f"Its boxes are {', '.join(map(str, boxes))}, which must fill the shape "
                f"{self.shape} without overlapping."
            )
