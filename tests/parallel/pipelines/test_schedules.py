"""Schedules are complete, never deadlock, and keep to their bounds of time and memory."""

from collections import deque
from itertools import product

import pytest

from anyzero.parallel.pipeline.schedules.orders import make_schedule
from anyzero.parallel.pipeline.schedules.schedule import Action, Kind, Schedule
from anyzero.parallel.pipeline.schedules.simulation import simulate
from anyzero.parallel.pipeline.stage import Placement

LAYOUTS = [(1, False), (2, False), (3, False), (2, True)]


def schedules(ranks, counts):
    for p, (rounds, turns_back), count, splits in product(ranks, LAYOUTS, counts, [False, True]):
        yield make_schedule(Placement(p, rounds, turns_back), count, splits), count


def ends_with_blocking_messages(schedule):
    """Whether it ends if each send waits for its receive, as on one stream of NCCL's."""
    rank_of, order, programs = schedule.placement.rank_of, simulate(schedule).sending(), []
    ends = {a: {rank_of(a.stage), rank_of(schedule.destination_of(a).stage)} for a in order}
    for rank, actions in enumerate(schedule.actions):
        due, program = deque(message for message in order if rank in ends[message]), deque()
        for action in actions:
            while schedule.source_of(action) in due:
                program.append(due.popleft())
                assert rank_of(program[-1].stage) != rank, "it would send what is not computed"
            while action in due:
                program.append(due.popleft())
                assert program[-1] == action or rank_of(program[-1].stage) != rank
        programs.append(program)
    while ready := [
        message
        for message in {program[0] for program in programs if program}
        if all(programs[rank][0] == message for rank in ends[message])
    ]:
        for rank in (rank for message in ready for rank in ends[message]):
            programs[rank].popleft()
    return not any(programs)


@pytest.mark.parametrize(
    ("ranks", "counts"),
    [([1, 2, 3], [1, 2, 7]), pytest.param(range(1, 9), range(1, 20), marks=pytest.mark.sweep)],
)
def test_each_action_is_done_once_by_its_rank_and_no_rank_waits_for_ever(ranks, counts):
    for schedule, count in schedules(ranks, counts):
        for rank, actions in enumerate(schedule.actions):
            stages = schedule.placement.stages_of(rank)
            expected = [Action(*each) for each in product(schedule.kinds, stages, range(count))]
            assert len(actions) == len(expected) and set(actions) == set(expected)
        assert ends_with_blocking_messages(schedule)
        assert ends_with_blocking_messages(schedule.only({Kind.FORWARD}))


@pytest.mark.parametrize(("p", "count"), [(2, 8), (4, 16), (4, 64)])
def test_bubbles_and_live_activations_are_those_of_the_literature(p, count):
    bounds = {  # the idle time in forwards of one stage, and the most forwards that are alive
        (Placement(p), False): (3 * (p - 1), p),
        (Placement(p), True): (p - 1, p),
        (Placement(p, 2), False): (3 * (p - 1), 3 * p - 1),
        (Placement(p, 2), True): (p - 1, 3 * p - 1),
        (Placement(p, 2, turns_back=True), True): (p - 1, 2 * p),
    }
    for (placement, splits), (idle, live) in bounds.items():
        schedule = make_schedule(placement, count, splits)
        timetable = simulate(schedule)
        assert [timetable.idle(rank) for rank in range(p)] == [idle] * p
        assert max(map(schedule.most_live, range(p))) == live


def test_a_deadlock_is_named():
    first, second = make_schedule(Placement(2), 2, False).actions
    with pytest.raises(ValueError, match="rank 0 waits at the backward of stage 0 for micro"):
        simulate(Schedule(Placement(2), (first, second[::-1])))


def test_a_drawing_shows_the_bubbles_and_latency_adds_to_them():
    schedule = make_schedule(Placement(2), 2, False)
    assert simulate(schedule).draw() == [
        "F0 F1 ......B0    ...B1    ",
        "...F0 B0    F1 B1    ......",
    ]
    assert simulate(schedule, latency=0.5).length == 10
