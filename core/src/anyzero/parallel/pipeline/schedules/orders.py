"""The schedules that we offer. Each works with any number of micro-batches."""

from collections import deque
from collections.abc import Iterator
from itertools import zip_longest

from anyzero.parallel.pipeline.schedules.schedule import Action, Kind, Schedule
from anyzero.parallel.pipeline.stage import Placement
from anyzero.parallel.splitting import shares


def splits_backward(name: str, placement: Placement) -> bool:
    """Whether the config's schedule leaves the weights' gradients for later."""
    return name.startswith("zero_bubble") or (name == "auto" and placement.turns_back)


def make_schedule(placement: Placement, micro_batches: int, splits_backward: bool) -> Schedule:
    """A V, or else 1F1B, which is interleaved if a rank has several stages.

    One that `splits_backward` is zero-bubble: it fills its bubbles with the weights' gradients.
    """
    if placement.turns_back:
        orders = _v_orders(placement, micro_batches)
    else:
        ranks = range(placement.ranks)
        orders = [list(_with_weights(_alternate(placement, micro_batches, r), r)) for r in ranks]
    schedule = Schedule(placement, tuple(map(tuple, orders)))
    return schedule if splits_backward else schedule.only({Kind.FORWARD, Kind.BACKWARD})


def _alternate(placement: Placement, micro_batches: int, rank: int) -> list[Action]:
    """Enough forwards to fill the pipeline, and then a forward and a backward in turn.

    With several stages, the rank takes a group of micro-batches through each in turn. A group has
    at least one for each rank, so that its first has come round by the time that its last has left.
    """
    stages, later_ranks = placement.stages_of(rank), placement.ranks - 1 - rank
    groups = shares(micro_batches, max(1, micro_batches // placement.ranks))
    forwards = [Action(Kind.FORWARD, s, i) for group in groups for s in stages for i in group]
    backwards = [Action(Kind.BACKWARD, s, i) for g in groups for s in stages[::-1] for i in g]
    warm_up = later_ranks
    if len(stages) > 1:
        warm_up = (len(stages) - 1) * len(groups[0]) + 2 * later_ranks
    pairs = zip_longest(forwards[warm_up:], backwards)
    return forwards[:warm_up] + [action for pair in pairs for action in pair if action]


def _with_weights(actions: list[Action], lag: int) -> Iterator[Action]:
    """A later rank has fewer forwards alive, so it can leave more weight gradients for the end."""
    waiting = deque[Action]()
    for action in actions:
        yield action
        if action.kind is Kind.BACKWARD:
            waiting.append(action._replace(kind=Kind.WEIGHTS))
            if len(waiting) > lag:
                yield waiting.popleft()
    yield from waiting


def _v_orders(placement: Placement, micro_batches: int) -> list[list[Action]]:
    """Play the batch out with actions that take one tick each, and note what each rank does.

    A rank does what others wait for as soon as it can, and weight gradients when it has nothing
    else to do. It keeps no more activations than the first rank of 1F1B does.
    """
    last, room = placement.stages - 1, placement.stages
    done = {kind: [0] * placement.stages for kind in Kind}
    forwards, backwards, weights = (done[kind] for kind in Kind)

    def choose(stages: list[int]) -> tuple[Kind, int] | None:
        live = sum(forwards[stage] - weights[stage] for stage in stages)
        for later, stage in enumerate(reversed(stages)):
            arrived = forwards[stage - 1] if stage else micro_batches
            # A micro-batch must leave room for itself in the rank's later stages.
            fits = live < room and forwards[stage] - weights[stage] < room - later
            if forwards[stage] < arrived and fits:
                return Kind.FORWARD, stage
        for stage in stages:
            if backwards[stage] < (forwards[last] if stage == last else backwards[stage + 1]):
                return Kind.BACKWARD, stage
        waiting = [stage for stage in stages if weights[stage] < backwards[stage]]
        return (Kind.WEIGHTS, waiting[0]) if waiting else None

    stages_by_rank = [placement.stages_of(rank) for rank in range(placement.ranks)]
    orders: list[list[Action]] = [[] for _ in stages_by_rank]
    while any(choices := list(map(choose, stages_by_rank))):
        for order, choice in zip(orders, choices, strict=True):
            if choice:
                kind, stage = choice
                order.append(Action(kind, stage, done[kind][stage]))
                done[kind][stage] += 1
    return orders
