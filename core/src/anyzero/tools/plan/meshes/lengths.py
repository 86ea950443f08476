"""How long a schedule takes, for many different times of its stages.

A simulation finds an order in which the actions can run. That order suits any times, so it is
found once, and each length is then one quick pass over it.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from anyzero.parallel.pipeline.schedules.schedule import Kind
from anyzero.parallel.pipeline.schedules.simulation import simulate
from anyzero.tools.plan.meshes.strategies import Order

_KINDS = list(Kind)


class _Entry(NamedTuple):
    """One action, in that order."""

    rank: int
    stage: int
    kind: int
    sender: int | None
    """The place of the action on another rank whose tensors it takes."""


def length_of(
    order: Order,
    ranks: int,
    micro_batches: int,
    stages: Sequence[Mapping[Kind, float]],
    latency: float,
) -> float:
    """As `simulate` gives it, if each stage's actions take those times."""
    durations = [[times[kind] for kind in _KINDS] for times in stages]
    clocks, ends = [0.0] * ranks, list[float]()
    for rank, stage, kind, sender in _entries(order, ranks, micro_batches):
        start = clocks[rank] if sender is None else max(clocks[rank], ends[sender] + latency)
        clocks[rank] = start + durations[stage][kind]
        ends.append(clocks[rank])
    return max(clocks)


@cache
def _entries(order: Order, ranks: int, micro_batches: int) -> list[_Entry]:
    schedule, entries = order.make(ranks, micro_batches), []
    rank_of = schedule.placement.rank_of
    places = {action: place for place, action in enumerate(simulate(schedule).spans)}
    for action in places:
        rank, source = rank_of(action.stage), schedule.source_of(action)
        sender = places[source] if source and rank_of(source.stage) != rank else None
        entries.append(_Entry(rank, action.stage, _KINDS.index(action.kind), sender))
    return entries
