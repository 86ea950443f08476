"""How a parameter's parts reach its *owner*, the one rank that steps it whole, and come back."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from anyzero.mesh.mesh import RankGroup
from anyzero.mesh.param_spec import Box, Split
from anyzero.optim.shards import ParamShard
from anyzero.zero.transport import Transport


class Part(NamedTuple):
    """Some positions of a flattened box."""

    box: Box
    start: int
    stop: int


@dataclass(frozen=True)
class Route:
    """The way between the ranks that hold parts of one parameter, and its owner.

    All of those ranks make each call, inside `Transport.together`. For any other it does nothing.
    """

    shape: torch.Size
    """The whole parameter's."""
    holders: Mapping[Part, list[int]]
    """The ranks of `among` that have each part. There are several where ZeRO keeps copies."""
    owner: int
    among: RankGroup
    transport: Transport

    @property
    def is_owner(self) -> bool:
        return self.among.rank == self.owner

    @property
    def is_in_place(self) -> bool:
        """Whether the owner's part is the whole parameter, and nobody else has any."""
        whole = Part(Box.whole(self.shape), 0, self.shape.numel())
        return self.holders in ({}, {whole: [self.owner]})

    def collect(self, own: torch.Tensor) -> torch.Tensor:
        """From each rank's part, a whole tensor on the owner and an empty one elsewhere."""
        transport, among = self.transport, self.among
        if not self.is_owner:
            if any(self._source(ranks) == among.rank for ranks in self.holders.values()):
                transport.send(own.to(transport.device), among, self.owner)
            return own.new_empty(0)
        whole = torch.empty(self.shape, dtype=own.dtype, device=transport.device)
        for box, parts in self._parts_by_box().items():
            is_whole = box == Box.whole(self.shape)
            values = whole if is_whole else whole.new_empty(box.sizes)
            for part in parts:
                place = values.view(-1)[part.start : part.stop]
                if (source := self._source(self.holders[part])) == self.owner:
                    place.copy_(own.view(-1))
                else:
                    transport.receive(place, among, source)
            if not is_whole:
                box.put(whole, values)
        return whole.to(own.device)

    def hand_back(self, whole: torch.Tensor, own: torch.Tensor) -> None:
        """Write the owner's `whole` into each rank's `own` part."""
        transport, among, own = self.transport, self.among, own.view(-1)
        if not self.is_owner:
            if any(among.rank in ranks for ranks in self.holders.values()):
                transport.receive(received := own.to(transport.device), among, self.owner)
                own.copy_(received)
            return
        for box, parts in self._parts_by_box().items():
            values = (whole if box == Box.whole(self.shape) else box.take(whole)).reshape(-1)
            for part in parts:
                for rank in self.holders[part]:
                    if rank == self.owner:
                        own.copy_(values[part.start : part.stop])
                    else:
                        sent = values[part.start : part.stop].to(transport.device)
                        transport.send(sent, among, rank)

    def _source(self, ranks: list[int]) -> int:
        return self.owner if self.owner in ranks else ranks[0]

    def _parts_by_box(self) -> dict[Box, list[Part]]:
        boxes = defaultdict[Box, list[Part]](list)
        for part in self.holders:
            boxes[part.box].append(part)
        return boxes


def routes_within_shard_groups(
    params: Sequence[ParamShard], transport: Transport
) -> dict[int, Route]:
    """For a model that is not split, by each parameter's index."""
    holders = {}
    for param in params:
        layout, segment, group = param.flat.layout, param.segment, param.flat.group
        spans = {i: segment.overlap(layout.shard(i))[0] for i in layout.shards_of(segment)}
        holders[param.index] = {
            Part(Box.whole(segment.shape), span.start, span.stop): [group.rank_with(index)]
            for index, span in spans.items()
            if span.start < span.stop
        }
    # Those that must be sent anyway go, the largest first, to the rank that has the least.
    routes, loads = {}, Counter[int]()
    for param in sorted(params, key=lambda p: (len(holders[p.index]) > 1, -_size_of(p))):
        among, ranks = param.flat.group.ranks, [r for (r,) in holders[param.index].values()]
        owner = min(
            ranks if len(ranks) == 1 else [*ranks, *range(among.size)], key=loads.__getitem__
        )
        loads[owner] += _size_of(param)
        routes[param.index] = Route(
            param.segment.shape, holders[param.index], owner, among, transport
        )
    return routes


def routes_to_unsplit(
    params: Sequence[ParamShard], splits: Mapping[torch.Tensor, Split], transport: Transport
) -> dict[int, Route]:
    """For a split model: one rank of the whole job owns each unsplit parameter. Collective."""
    among = transport.mesh.everyone
    own = {p.segment.name: [p.in_parameter.start, p.in_parameter.stop] for p in params}
    everyone = transport.coordinator.exchange({n: s for n, s in own.items() if s[0] < s[1]})
    shapes = {p.index: torch.Size(splits.get(p.parameter, p.segment).shape) for p in params}
    routes, loads = {}, Counter[int]()
    for param in sorted(params, key=lambda p: (-shapes[p.index].numel(), p.segment.name)):
        shape, split = shapes[param.index], splits.get(param.parameter)
        holders: dict[Part, list[int]] = {}
        for rank, spans in enumerate(everyone):
            if span := spans.get(param.segment.name):
                box = split.boxes[rank] if split else Box.whole(shape)
                holders.setdefault(Part(box, *span), []).append(rank)
        candidates = (rank for ranks in holders.values() for rank in ranks)
        owner = min(candidates, key=loads.__getitem__, default=0)
        loads[owner] += shape.numel()
        routes[param.index] = Route(shape, holders, owner, among, transport)
    return routes


def _size_of(param: ParamShard) -> int:
    return param.segment.shape.numel()
