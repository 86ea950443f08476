"""The part of each trainable parameter that this rank updates."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from anyzero.zero.params.flat import Flat
from anyzero.zero.params.local_slice import LocalSlice
from anyzero.zero.plan.layout import Segment
from anyzero.zero.reduce.gradient import FlatGradient


@dataclass(frozen=True)
class ParamShard:
    """The part of one parameter that lies in this rank's shard of its flat. It may be empty."""

    parameter: nn.Parameter
    segment: Segment
    group: int
    in_parameter: slice
    in_shard: slice
    flat: Flat
    index: int
    """Where its parameter is in the step's per-parameter vectors."""

    @property
    def is_empty(self) -> bool:
        return bool(self.in_shard.start == self.in_shard.stop)

    @property
    def is_whole(self) -> bool:
        return self.in_parameter == slice(0, self.segment.shape.numel())

    def local_slice(self, values: torch.Tensor, span: slice | None = None) -> LocalSlice:
        """A slice over `values`, which are at that span of the parameter, or at this shard's."""
        start, span = self.segment.start, span or self.in_parameter
        return LocalSlice(
            self.segment, slice(start + span.start, start + span.stop), [values.view(-1)]
        )


@dataclass(frozen=True)
class FlatShard:
    """This rank's shard of one trainable flat, with the part of each parameter that is in it."""

    gradient: FlatGradient
    params: list[ParamShard]
    indices: slice
    """Where its parameters are in the step's per-parameter vectors."""


def shards_of(gradients: Sequence[FlatGradient], optimizer: Optimizer) -> list[FlatShard]:
    groups = {p: i for i, group in enumerate(optimizer.param_groups) for p in group["params"]}
    shards, count = [], 0
    for gradient in gradients:
        flat = gradient.flat
        members = zip(flat.parameters, flat.layout.segments, strict=True)
        params = [
            ParamShard(
                parameter,
                segment,
                groups[parameter],
                *segment.overlap(flat.shard_range),
                flat,
                index,
            )
            for index, (parameter, segment) in enumerate(members, count)
        ]
        shards.append(FlatShard(gradient, params, slice(count, count + len(params))))
        count += len(params)
    return shards


def are_whole(shards: Sequence[FlatShard]) -> bool:
    """Whether each is all of its flat, as at stage 0 or with one rank."""
    flats = (shard.gradient.flat for shard in shards)
    return all(flat.owns_all or flat.group.ranks.size == 1 for flat in flats)


@contextmanager
def standing_in(
    optimizer: Optimizer, tensors: Sequence[list[torch.Tensor]], state: Any = None
) -> Iterator[None]:
    """Swap other tensors into the groups, which at all other times hold the model's parameters.

    `state`, if it is given, is theirs.
    """
    usual = [group["params"] for group in optimizer.param_groups], optimizer.state

    def install(members: Sequence[list[torch.Tensor]], their_state: Any) -> None:
        if state is not None:
            vars(optimizer)["state"] = their_state
        for group, parameters in zip(optimizer.param_groups, members, strict=True):
            group["params"] = parameters

    # Not `finally`, which Ctrl-C could cut short. Loading a checkpoint would not mend that.
    try:
        install(tensors, state)
        yield
        install(*usual)
    except BaseException:
        install(*usual)
        raise
