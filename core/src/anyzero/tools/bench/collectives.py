"""Time the collectives that the engine itself would use: within hosts, between them, and in all."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist

from anyzero.hal.accelerator import Accelerator
from anyzero.hal.collectives import Collectives, Group, Handle
from anyzero.tools.bench.clock import Clock
from anyzero.tools.plan.measured import CollectiveTime

_SMALLEST = 1 << 10
_GROWTH = 16
_FP32 = 4


class Grouping(NamedTuple):
    """A division of the ranks into groups, which all run their collectives at once."""

    kind: Literal["host", "network", "all"]
    groups: list[list[int]]

    @property
    def size(self) -> int:
        return max(map(len, self.groups))


def groupings_of(hosts: Sequence[list[int]]) -> list[Grouping]:
    """`hosts` has each one's ranks. A group of the network has one rank of each host."""
    fewest, most = min(map(len, hosts)), max(map(len, hosts))
    found = [Grouping("host", list(hosts))] if most > 1 else []
    if len(hosts) > 1:
        found.append(Grouping("network", [[h[i] for h in hosts] for i in range(fewest)]))
    if len(found) > 1:
        found.append(Grouping("all", [sorted(rank for host in hosts for rank in host)]))
    return found


def time_collectives(
    accelerator: Accelerator, clock: Clock, grouping: Grouping, largest: int
) -> Iterator[CollectiveTime]:
    """Each kind, at sizes up to `largest` bytes. Collective."""
    made = {tuple(ranks): dist.new_group(ranks) for ranks in grouping.groups if len(ranks) > 1}
    group = next((made[ranks] for ranks in made if dist.get_rank() in ranks), None)
    collectives, device = accelerator.create_collectives(), accelerator.current_device_name()
    size = grouping.size if group is None else dist.get_world_size(group)
    for nbytes in _sizes(largest):
        whole = torch.zeros(size * max(1, nbytes // _FP32 // size), device=device)
        for name, start in _calls(collectives, group, whole, size).items():
            seconds = clock.time(_waiting_for(start) if group else lambda: None)
            yield CollectiveTime(
                name=name, group=grouping.kind, ranks=grouping.size, nbytes=nbytes, seconds=seconds
            )
    collectives.close()


def link_figures(grouping: Grouping, times: Sequence[CollectiveTime]) -> dict[str, float]:
    """The fields of `Cluster` with which its rings take as long as ZeRO's two collectives did."""
    if grouping.kind == "all":
        return {}
    rings = [each for each in times if each.name in ("all-gather", "reduce-scatter")]
    smallest, largest = (pick(each.nbytes for each in rings) for pick in (min, max))
    short, long = (
        sum(each.seconds for each in rings if each.nbytes == nbytes) / 2 / (grouping.size - 1)
        for nbytes in (smallest, largest)
    )
    bandwidth = largest / grouping.size / max(long - short, long / 2)
    if grouping.kind == "host":
        return {"link_bandwidth": bandwidth, "link_latency": short}
    return {"network_bandwidth": bandwidth * len(grouping.groups), "network_latency": short}


def bus_bandwidth(time: CollectiveTime) -> float:
    """What each rank's link must carry in a second, which is how NCCL's tests compare sizes."""
    others = 1 - 1 / time.ranks
    factor = {"all-reduce": 2 * others, "broadcast": 1, "send": 1}.get(time.name, others)
    return factor * time.nbytes / time.seconds


def _sizes(largest: int) -> list[int]:
    sizes = [largest]
    while sizes[-1] // _GROWTH > _SMALLEST:
        sizes.append(sizes[-1] // _GROWTH)
    return [_SMALLEST, *reversed(sizes)]


def _calls(
    collectives: Collectives, group: Group, whole: torch.Tensor, size: int
) -> dict[str, Callable[[], Handle]]:
    other, shard = torch.zeros_like(whole), whole.new_zeros(whole.numel() // size)
    rank = 0 if group is None else dist.get_rank(group)
    sends, receives = [(whole, (rank + 1) % size)], [(other, (rank - 1) % size)]
    return {
        "all-gather": lambda: collectives.all_gather(whole, shard, group),
        "reduce-scatter": lambda: collectives.reduce_scatter(shard, whole, group),
        "all-reduce": lambda: collectives.all_reduce(whole, group),
        "all-to-all": lambda: collectives.all_to_all(other, whole, group),
        "broadcast": lambda: collectives.broadcast(whole, 0, group),
        "send": lambda: collectives.send_and_receive(sends, receives, group),
    }


def _waiting_for(start: Callable[[], Handle]) -> Callable[[], Any]:
    return lambda: start().wait()
