"""What a backend offers if its ranks address the same memory."""

import torch

from anyzero.hal.collectives import SharedMemory, Term
from anyzero.tools.conformance.check import Checks
from anyzero.tools.conformance.expectations import Skip, expect, skip_unless
from anyzero.tools.conformance.subject import Subject

checks = Checks("shared_memory", needs="collectives.setup collectives.barrier", on_all_ranks=True)

_MEMBER = "shared_memory"
_PART = 300_007  # elements: more than a bounded buffer passes in one piece, and no whole pages


def _memory_of(subject: Subject) -> SharedMemory:
    collectives = subject.collectives
    subject.focus(_MEMBER)
    if (memory := collectives.shared_memory()) is None:
        raise Skip("the ranks share no memory")
    return memory


@checks.add("buffers", _MEMBER)
def buffers(subject: Subject) -> None:
    shared = _memory_of(subject).allocate(_PART)
    skip_unless(shared, "no shared buffer can be had here")
    assert shared is not None
    whole = shared.whole().view(subject.ranks, _PART)

    def expect_parts(first: int, when: str) -> None:
        subject.exchange("written")
        wanted = torch.arange(first, first + subject.ranks)[:, None]
        expect(_MEMBER, (whole.cpu() == wanted).all(), f"showed the wrong parts {when}")
        expect(_MEMBER, not shared.has_private_writes(), f"reported private writes {when}")
        subject.exchange("read")

    for first in (1, 2):
        shared.part.fill_(first + subject.rank)
        expect_parts(first, "after their owners wrote them")
    whole[-1, -1] = 0
    expect(_MEMBER, shared.has_private_writes(), "missed a write to the whole")
    shared.drop_private_writes()
    expect_parts(2, "after a private write was dropped")


@checks.add("terms", _MEMBER)
def terms(subject: Subject) -> None:
    memory, length = _memory_of(subject), subject.ranks * _PART
    for name, dtype in subject.floats("fp32", "bf16", "fp16").items():
        total, own = torch.zeros(length), []
        for rank in range(subject.ranks):
            for start, stop in ((rank, 99), (length // 3 + rank, length - 5)):
                values = torch.arange(start, stop) % 7  # so that every sum is exact
                total[start:stop] += values / 2
                if rank == subject.rank:
                    own.append(Term(start, subject.put(values.to(dtype)), 0.5))
        shard = subject.put(torch.full([_PART], torch.nan, dtype=dtype))
        subject.focus(_MEMBER, name)
        squares, non_finite = memory.reduce_scatter(shard, own).tolist()
        wanted = total.view(subject.ranks, _PART)[subject.rank]
        expect(_MEMBER, torch.equal(shard.cpu().float(), wanted), "gave a wrong sum of terms")
        is_close = abs(squares / wanted.double().square().sum() - 1) < 1e-5
        expect(_MEMBER, is_close and not non_finite, "gave a wrong norm for a sum of terms")
