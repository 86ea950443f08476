"""Every collective, dtype and reduction, on real ranks."""

import time
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import cycle, product

import torch
import torch.distributed as dist

from anyzero.hal.collectives import Collectives, Group, Reduction
from anyzero.tools.conformance.calls import Form, Trial
from anyzero.tools.conformance.check import Checks
from anyzero.tools.conformance.expectations import expect, expect_equal, skip_unless
from anyzero.tools.conformance.subject import Subject

checks = Checks(
    "collectives",
    needs="devices.placement devices.synchronize devices.selection pinning collectives.setup",
    on_all_ranks=True,
)

MEMBERS = ("all_gather", "reduce_scatter", "all_reduce", "broadcast", "all_to_all")
_EACH_ALONE = " ".join(f"collectives.{member}" for member in MEMBERS)
_LARGE = 1_300_003  # elements in all: more than a bounded buffer passes in one piece
_LATENESS = 0.1  # seconds


def _forms(
    member: str, dtypes: Iterable[torch.dtype], ranks: int, group: Group = None
) -> Iterator[Form]:
    reductions = list(Reduction) if "reduce" in member else [Reduction.SUM]
    places = (False, True) if member in ("all_gather", "reduce_scatter") else (False,)
    sources = range(ranks) if member in ("broadcast", "send") else [0]
    for dtype, reduction, in_place, source in product(dtypes, reductions, places, sources):
        yield Form(member, dtype, 1001, reduction, in_place, source, shift=1, group=group)


def _run_all(subject: Subject, member: str) -> str:
    dtypes = subject.floats() | {"int32": torch.int32, "int64": torch.int64}
    if "reduce" not in member:  # the engine copies bytes, and not every library sums them
        dtypes["uint8"] = torch.uint8
    forms = list(_forms(member, dtypes.values(), subject.ranks))
    for length, dtype in zip(
        (1, 3, 64, 4099), cycle(reversed(subject.floats("fp32", "bf16").values()))
    ):
        forms.append(Form(member, dtype, length))
    parts = 1 if member in ("all_reduce", "broadcast", "send") else subject.ranks
    forms.append(Form(member, length=_LARGE // parts, source=subject.ranks - 1))
    for form in forms:
        Trial(subject, form).run()
    return f"{len(forms)} calls in {', '.join(dtypes)}"


@checks.add(
    "setup",
    "collectives_library communication_backend_name library_needs_device create_collectives",
)
def setup(subject: Subject) -> str:
    subject.join()
    library = subject.accelerator.communication_backend_name()
    expect_equal("communication_backend_name", dist.get_world_size(), subject.ranks, "ranks met:")
    own = subject.accelerator.collectives_library()
    expect("collectives_library", library in (own, "gloo"), f"is {own!r}, but {library} is in use")
    needs_device = subject.accelerator.library_needs_device()
    expect("library_needs_device", isinstance(needs_device, bool), f"returned {needs_device!r}")
    collectives = subject.accelerator.create_collectives()
    is_right = isinstance(collectives, Collectives)
    expect("create_collectives", is_right, f"returned {collectives!r}, which is no Collectives")
    return f"{type(collectives).__name__} over {library}"


for _member in MEMBERS:
    checks.add(_member, _member)(partial(_run_all, member=_member))


@checks.add("point_to_point", "send receive")
def point_to_point(subject: Subject) -> str:
    skip_unless(subject.ranks > 1, "one rank has nobody to send to")
    return _run_all(subject, "send")


@checks.add("barrier", "barrier")
def barrier(subject: Subject) -> None:
    collectives = subject.collectives
    subject.focus("barrier")
    for turn, latecomer in enumerate((0, subject.ranks - 1), start=1):
        subject.exchange("ready")
        if subject.rank == latecomer:
            time.sleep(_LATENESS)
        subject.store.add("arrivals", 1)
        collectives.barrier().wait()
        subject.unwatched.synchronize()
        missing = turn * subject.ranks - subject.store.add("arrivals", 0)
        expect("barrier", missing <= 0, f"returned before {missing} of the ranks had reached it")


@checks.add("agreement", "all_reduce", "collectives.all_reduce")
def agreement(subject: Subject) -> None:
    """Replicas drift apart unless a sum that rounds does so in the same way on every rank."""
    skip_unless(subject.ranks > 1, "one rank has nobody to disagree with")
    for name, dtype in subject.floats().items():
        values = subject.put(torch.randn(subject.ranks, 10_007)[subject.rank].to(dtype))
        collectives = subject.collectives
        subject.focus("all_reduce", name)
        collectives.all_reduce(values).wait()
        digests = subject.exchange(str(zlib.crc32(values.cpu().double().numpy().tobytes())))
        expect("all_reduce", len(set(digests)) == 1, "rounded its sum differently on each rank")


@checks.add("in_flight", " ".join(("start", "overlaps", *MEMBERS)), _EACH_ALONE)
def in_flight(subject: Subject) -> None:
    collectives = subject.collectives
    subject.focus("overlaps")
    answers = subject.exchange(repr(collectives.overlaps()))
    expect("overlaps", set(answers) in ({"True"}, {"False"}), f"the ranks answered {answers}")
    trials = [Trial(subject, Form(member, length=20_011)) for member in MEMBERS * 2]
    for trial in trials:
        trial.start()
    for trial in reversed(trials):
        trial.wait()
        trial.verify()


@checks.add("sizes", "default_bucket_size default_prefetch_size")
def sizes(subject: Subject) -> None:
    for member, least in (("default_bucket_size", 1), ("default_prefetch_size", 0)):
        size = getattr(subject.accelerator, member)()
        is_count = isinstance(size, int) and size >= least
        expect(member, is_count, f"returned {size!r}, and not a count of at least {least}")


@checks.add("side_stream", " ".join(MEMBERS), f"{_EACH_ALONE} streams")
def side_stream(subject: Subject) -> None:
    """As the engine calls them: each follows, and is awaited on, whichever stream is current."""
    accelerator = subject.unwatched
    skip_unless(accelerator.has_streams(), "the device has no streams")
    side, main = accelerator.Stream(), accelerator.current_stream()
    for member in MEMBERS:
        trial = Trial(subject, Form(member, length=100_003))
        side.wait_stream(main)
        with accelerator.stream(side):
            trial.input.neg_().neg_()
            trial.start()
            trial.wait()
        main.wait_stream(side)
        trial.verify()


@checks.add(
    "subgroups", " ".join((*MEMBERS, "barrier")), f"{_EACH_ALONE} collectives.point_to_point"
)
def subgroups(subject: Subject) -> str:
    subject.join()
    # Rank 0 is kept apart, so that ranks in the larger group differ from their global ranks.
    splits = [ranks for ranks in ([0], list(range(1, subject.ranks))) if ranks]
    subject.focus("communication_backend_name", "making a subgroup")
    groups = [dist.new_group(ranks) for ranks in splits]
    group = groups[min(subject.rank, 1)]
    ranks = dist.get_world_size(group)
    members = (*MEMBERS, "send") if ranks > 1 else MEMBERS
    for member in members:
        for form in _forms(member, [torch.float32], ranks, group):
            Trial(subject, form).run()
    subject.focus("barrier", "in a subgroup")
    subject.collectives.barrier(group).wait()
    return " and ".join(map(str, splits))


@checks.add("close", "close", _EACH_ALONE)
def close(subject: Subject) -> None:
    Trial(subject, Form("all_reduce")).run()
    subject.focus("close")
    subject.collectives.close()
    del subject.collectives  # the process group stays, so the next ones must work
    Trial(subject, Form("all_reduce")).run()
