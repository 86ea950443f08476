"""What every kind of model parallelism gives the engine: specs, and a change to the modules."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from types import MappingProxyType

import torch
from torch import nn

from anyzero.errors import ConfigError
from anyzero.mesh.mesh import Mesh
from anyzero.mesh.param_spec import Box, ParamSpec
from anyzero.parallel.calls import Call


class Splitting(ABC):
    """One kind's plan for a model. Making it changes nothing, and sends nothing."""

    specs: Mapping[torch.Tensor, ParamSpec]
    """For each parameter or buffer that it cuts, or whose gradient it makes partial."""

    whole_blocks: Sequence[nn.Module] = ()
    """Those whose ranks take different paths inside, so ZeRO must gather all of it first."""

    meetings: Mapping[nn.Module, Callable[[], object]] = MappingProxyType({})
    """Once it is applied: for each module that a script calls, what comes before ZeRO's gather."""

    roll_call: Callable[[Call], None] | None = None
    """Once it is applied: what checks that all the ranks of its group are in one call."""

    @abstractmethod
    def apply(self, mesh: Mesh) -> None:
        """Make the modules compute on their tensors, which have been cut by now. Collective."""


def unsplit_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    """The shape of a tensor that has not been cut yet. `zero.Init` may have sharded it."""
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def shares(count: int, ranks: int) -> list[range]:
    """Each rank's run of that many things. The first ranks get the ones that are left over."""
    sizes = [count // ranks + (rank < count % ranks) for rank in range(ranks)]
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def cut(axis: str, shape: Sequence[int], dim: int, runs: Sequence[range]) -> ParamSpec:
    """The spec of a tensor of which this rank has those runs of one dimension."""
    ranges: list[Sequence[range]] = list(Box.whole(shape).ranges)
    ranges[dim] = runs
    return ParamSpec(split_over=(axis,), shape=tuple(shape), ranges=Box.of(ranges).ranges)


def held_if(axis: str, shape: Sequence[int], is_here: bool) -> ParamSpec:
    """The spec of a tensor that one rank along the axis has all of, and the others none."""
    box = Box.whole(shape) if is_here else Box.nothing(shape)
    return ParamSpec(split_over=(axis,), shape=tuple(shape), ranges=box.ranges)


def intersect(first: ParamSpec, second: ParamSpec) -> ParamSpec:
    """The spec of a tensor that two kinds both have a spec for."""
    both = replace(
        first if first.split_over else second,
        split_over=(*first.split_over, *second.split_over),
        sum_over=(*first.sum_over, *second.sum_over),
        divisor=second.divisor if first.divisor is None else first.divisor,
    )
    if first.ranges is None or second.ranges is None:
        return both
    assert both.shape is not None
    boxes, nothing = [Box.of(first.ranges), Box.of(second.ranges)], Box.nothing(both.shape)
    if nothing in boxes:
        return replace(both, ranges=nothing.ranges)
    ranges = []
    for whole, *given in zip(Box.whole(both.shape).ranges, *(b.ranges for b in boxes), strict=True):
        parts = [runs for runs in given if runs != whole] or [whole]
        if len(parts) > 1:
            raise ConfigError(f"{' and '.join(both.split_over)} would cut the same dimension.")
        ranges.append(parts[0])
    return replace(both, ranges=tuple(ranges))
