"""The calls in which each pair of ranks has sizes of its own: uneven all-to-alls, and batches."""

from collections.abc import Iterator
from itertools import product

import torch
import torch.distributed as dist

from anyzero.hal.collectives import Group
from anyzero.tools.conformance.check import Checks
from anyzero.tools.conformance.subject import Subject
from anyzero.tools.conformance.tensors import Guarded, expect_close

# Their defaults are made of `send` and `receive`.
checks = Checks("messages", needs="collectives.point_to_point", on_all_ranks=True)

_LARGE = 700_003  # elements: more than a bounded buffer passes in one piece


class _Parts:
    """What each rank of a group has for each, itself included. Every rank draws them all."""

    def __init__(self, dtype: torch.dtype, unit: int, group: Group) -> None:
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        self.group = group
        self._name = f"multiples of {unit} x {str(dtype).removeprefix('torch.')}"
        parts = {
            (sender, receiver): torch.randint(100, [unit * ((sender + 2 * receiver) % 3)])
            for sender, receiver in product(range(self.ranks), repeat=2)
        }
        self.sent = [parts[self.rank, peer].to(dtype) for peer in range(self.ranks)]
        self.wanted = [parts[peer, self.rank].to(dtype) for peer in range(self.ranks)]

    def __str__(self) -> str:
        return self._name + ", in a subgroup" * (self.group is not None)


def _cases(subject: Subject) -> Iterator[_Parts]:
    subject.join()
    # Rank 0 is kept apart, so that ranks in the larger group differ from their global ranks.
    groups = [dist.new_group(ranks) for ranks in ([0], list(range(1, subject.ranks))) if ranks]
    subgroup = groups[min(subject.rank, 1)]
    for group in (None, subgroup):  # a batch must not be a group's first call
        subject.focus("all_reduce")
        subject.collectives.all_reduce(subject.put(torch.zeros(1)), group).wait()
    for dtype in (*subject.floats().values(), torch.int64, torch.uint8):
        yield _Parts(dtype, 1001, None)
    for unit in (0, _LARGE):
        yield _Parts(torch.float32, unit, None)
    yield _Parts(torch.float32, 1001, subgroup)


@checks.add("all_to_all_uneven", "all_to_all_uneven start_uneven")
def all_to_all_uneven(subject: Subject) -> None:
    member = "all_to_all_uneven"
    for parts in _cases(subject):
        wanted = torch.cat(parts.wanted)
        input = Guarded("the input", torch.cat(parts.sent), subject.device, 1)
        output = Guarded("the output", torch.ones_like(wanted), subject.device, 1)
        sizes = [len(part) for part in parts.wanted], [len(part) for part in parts.sent]
        collectives = subject.collectives
        subject.focus(member, str(parts))
        collectives.all_to_all_uneven(output.tensor, input.tensor, *sizes, parts.group).wait()
        expect_close(member, "the output", output.read(member), wanted)
        input.expect_unchanged(member)
        subject.expect_no_faults(member)


@checks.add("send_and_receive", "send_and_receive start_batch")
def send_and_receive(subject: Subject) -> None:
    """Two batches are in flight, in each of which every rank sends to every rank."""
    member = "send_and_receive"
    for parts in _cases(subject):
        sent = [
            [Guarded("a message", x + n, subject.device, 1) for x in parts.sent] for n in (0, 1)
        ]
        places = [
            [Guarded("a message", torch.ones_like(x), subject.device, 1) for x in parts.wanted]
            for _ in sent
        ]
        collectives = subject.collectives
        subject.focus(member, str(parts))
        handles = [
            collectives.send_and_receive(_addressed(sends), _addressed(receives), parts.group)
            for sends, receives in zip(sent, places, strict=True)
        ]
        for batch in (1, 0):
            handles[batch].wait()
            for message, place, wanted in zip(
                sent[batch], places[batch], parts.wanted, strict=True
            ):
                expect_close(member, "a message", place.read(member), wanted + batch)
                message.expect_unchanged(member)
        subject.expect_no_faults(member)


def _addressed(messages: list[Guarded]) -> list[tuple[torch.Tensor, int]]:
    return [(message.tensor, peer) for peer, message in enumerate(messages)]
