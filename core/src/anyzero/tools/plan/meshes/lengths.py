"""How long a schedule takes, for many different times of its stages.

An order in which the actions can run suits any times. So it is found once, and each length is then
one quick pass over it.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from anyzero.parallel.pipeline.schedules.schedule import Action, Kind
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
        start = clocks[rank]
        if sender is not None and (arrival := ends[sender] + latency) > start:
            start = arrival
        clocks[rank] = end = start + durations[stage][kind]
        ends.append(end)
    return max(clocks)


@cache
def _entries(order: Order, ranks: int, micro_batches: int) -> list[_Entry]:
    """A rank goes on until it needs an action that has not run, and is woken once that has."""
    schedule = order.make(ranks, micro_batches)
    rank_of = schedule.placement.rank_of
    remaining = [deque(actions) for actions in schedule.actions]
    entries, places, awaited = list[_Entry](), dict[Action, int](), dict[Action, int]()
    awake = list(range(ranks))
    while awake:
        actions = remaining[rank := awake.pop()]
        while actions:
            source = schedule.source_of(actions[0])
            if source and source not in places:
                awaited[source] = rank
                break
            sender = places[source] if source and rank_of(source.stage) != rank else None
            places[action := actions.popleft()] = len(entries)
            entries.append(_Entry(rank, action.stage, _KINDS.index(action.kind), sender))
            if action in awaited:
                awake.append(awaited.pop(action))
    assert not awaited, "The schedule has a deadlock."
    return entries
