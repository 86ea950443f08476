"""Shared memory for groups on one host, and gloo for everything else."""

import os

from anyzero.errors import ConfigError
from anyzero.hal.collectives import DONE, Call, Collectives, Group, Handle, TorchCollectives
from anyzero_cpu.network import Network
from anyzero_cpu.rendezvous import Placement, find_placement
from anyzero_cpu.shared_memory import COPIES, SUMS, Neighbours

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
        neighbours = self.shared_memory(call.group) if call.kind in COPIES + SUMS else None
        if neighbours is None or not neighbours.can_run(call):
            return self._network.start(call)
        neighbours.run(call.kind, call.output, call.input, call.peer)
        return DONE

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
