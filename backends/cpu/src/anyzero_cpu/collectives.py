"""Shared memory for groups on one host, and gloo for everything else."""

import os
from collections.abc import Sequence

from anyzero.errors import ConfigError
from anyzero.hal.collectives import (
    DONE,
    Call,
    Collectives,
    Group,
    Handle,
    Handles,
    Kind,
    TorchCollectives,
)
from anyzero_cpu.network import Network
from anyzero_cpu.rendezvous import Placement, find_placement
from anyzero_cpu.shared_memory import Neighbours

TRANSPORT_VARIABLE = "ANYZERO_CPU_COLLECTIVES"


def wants_shared_memory() -> bool:
    transport = os.environ.get(TRANSPORT_VARIABLE, "").strip().lower() or "auto"
    if transport not in ("auto", "gloo"):
        raise ConfigError(f"{TRANSPORT_VARIABLE} is {transport!r}. Use auto or gloo.")
    return transport == "auto"


class SharedMemoryCollectives(Collectives):
    """Collectives through shared memory where a group is on one host, and otherwise gloo."""

    def __init__(self) -> None:
        self._placements = _Placements(wants_shared_memory())
        self._network = Network(self._placements.__getitem__)

    def start(self, call: Call) -> Handle:
        # Only two ranks make these calls, and the first look at a group takes them all.
        is_message = call.kind in (Kind.SEND, Kind.RECEIVE)
        neighbours = None if is_message else self.shared_memory(call.group)
        if neighbours and neighbours.can_run(call):
            neighbours.run(call.kind, call.output, call.input, call.peer)
        elif neighbours and neighbours.can_reduce_by_gathering(call):
            neighbours.reduce_by_gathering(call.output, call.reduction)
        else:
            return self._network.start(call)
        return DONE

    def start_uneven(
        self, call: Call, output_sizes: Sequence[int], input_sizes: Sequence[int]
    ) -> Handle:
        neighbours = self.shared_memory(call.group)
        if neighbours is None or not neighbours.can_run(call):
            return self._network.start_uneven(call, output_sizes, input_sizes)
        neighbours.all_to_all(call.output, call.input, output_sizes, input_sizes)
        return DONE

    def start_batch(self, calls: Sequence[Call]) -> Handle:
        neighbours = self._placements[calls[0].group].neighbours
        if neighbours is None:
            return self._network.start_batch(calls)
        near = [call for call in calls if neighbours.includes(call)]
        far = [call for call in calls if not neighbours.includes(call)]
        over_network = self._network.start_batch(far) if far else DONE
        return Handles([neighbours.start_batch(near), over_network])

    def shared_memory(self, group: Group = None) -> Neighbours | None:
        neighbours = self._placements[group].neighbours
        return neighbours if neighbours and neighbours.is_whole_group else None

    def overlaps(self, group: Group = None) -> bool:
        # The ranks' own cores do the copying, so starting early would only cost memory.
        return self.shared_memory(group) is None

    def close(self) -> None:
        for _, neighbours in self._placements.values():
            if neighbours:
                neighbours.close()
        self._placements.clear()
        self._network.close()


class _Placements(dict[Group, Placement]):
    """Where each group's ranks are. The first look at a group is collective."""

    def __init__(self, wanted: bool) -> None:
        self._wanted = wanted

    def __missing__(self, group: Group) -> Placement:
        self[group] = placement = find_placement(group, TorchCollectives(), self._wanted)
        return placement
