"""Play a schedule out with given times, to find its bubbles, or that it would never end."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from anyzero.parallel.pipeline.schedules.schedule import Action, Kind, Schedule


class Span(NamedTuple):
    """When an action runs."""

    start: float
    end: float


@dataclass(frozen=True)
class Timetable:
    """When each action of a schedule runs, if each starts as soon as it can."""

    schedule: Schedule
    spans: Mapping[Action, Span]

    @property
    def length(self) -> float:
        return max(span.end for span in self.spans.values())

    def idle(self, rank: int) -> float:
        """The sum of the rank's bubbles."""
        spans = (self.spans[action] for action in self.schedule.actions[rank])
        return self.length - sum(end - start for start, end in spans)

    def sending(self) -> list[Action]:
        """The actions whose tensors go to another rank, in the order in which they end.

        If all ranks send and receive in this order, none waits for ever, even where sends block.
        """
        rank_of, found = self.schedule.placement.rank_of, []
        for action in self.spans:
            destination = self.schedule.destination_of(action)
            if destination and rank_of(destination.stage) != rank_of(action.stage):
                found.append(action)
        return sorted(found, key=lambda action: (self.spans[action].end, action.stage))

    def draw(self, columns_per_unit: float = 3) -> list[str]:
        """A line for each rank, as in `F0 F1 ...B0`. Every second stage of one is in lower case."""
        lines, ranks = [], self.schedule.placement.ranks
        for actions in self.schedule.actions:
            line = ""
            for action in actions:
                start, end = (round(time * columns_per_unit) for time in self.spans[action])
                label = f"{action.kind.value}{action.micro_batch}"
                label = label.lower() if action.stage // ranks % 2 else label
                line = line.ljust(start, ".") + label.ljust(end - start)[: end - start]
            lines.append(line.ljust(round(self.length * columns_per_unit), "."))
        return lines


def simulate(
    schedule: Schedule, duration: Callable[[Action], float] | None = None, latency: float = 0
) -> Timetable:
    """`latency` is the time that tensors take from one rank to another.

    By default, a forward takes 1, and a backward and its weight gradients 2 between them.
    It raises `ValueError` if ranks would wait for each other for ever.
    """
    duration = duration or _usual_durations(schedule)
    rank_of, spans = schedule.placement.rank_of, dict[Action, Span]()
    places, clocks = [0] * len(schedule.actions), [0.0] * len(schedule.actions)

    def advance(rank: int) -> bool:
        actions, first = schedule.actions[rank], places[rank]
        while places[rank] < len(actions):
            needed = _needed_by(action := actions[places[rank]], schedule)
            if not all(other in spans for other in needed):
                break
            arrivals = (spans[a].end + latency * (rank_of(a.stage) != rank) for a in needed)
            start = max([clocks[rank], *arrivals])
            clocks[rank], places[rank] = start + duration(action), places[rank] + 1
            spans[action] = Span(start, clocks[rank])
        return places[rank] > first

    while sum(map(advance, range(len(places)))):
        pass
    for rank, (actions, place) in enumerate(zip(schedule.actions, places, strict=True)):
        if place < len(actions):
            raise ValueError(f"The schedule has a deadlock: rank {rank} waits at {actions[place]}.")
    return Timetable(schedule, spans)


def _usual_durations(schedule: Schedule) -> Callable[[Action], float]:
    backward = 1 if Kind.WEIGHTS in schedule.kinds else 2
    return lambda action: backward if action.kind is Kind.BACKWARD else 1


def _needed_by(action: Action, schedule: Schedule) -> list[Action]:
    earlier = {Kind.BACKWARD: Kind.FORWARD, Kind.WEIGHTS: Kind.BACKWARD}.get(action.kind)
    own = action._replace(kind=earlier) if earlier else None
    return [needed for needed in (own, schedule.source_of(action)) if needed]
