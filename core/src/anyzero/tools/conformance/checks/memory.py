"""Memory figures follow what is allocated, and storages can lose and regain their memory."""

import torch

from anyzero.tools.conformance.check import Checks
from anyzero.tools.conformance.expectations import expect, expect_equal
from anyzero.tools.conformance.subject import Subject
from anyzero.tools.conformance.tensors import expect_close

checks = Checks("memory", needs="devices.placement devices.synchronize")

_BLOCK = 40 << 20  # above the size at which malloc returns freed memory to the system
_SLACK = _BLOCK // 4  # figures for host memory move with whatever else the process does


def _block(subject: Subject) -> torch.Tensor:
    block = torch.ones(_BLOCK // 4, device=subject.device)
    subject.unwatched.synchronize()
    return block


def _figure(subject: Subject, member: str) -> int:
    subject.unwatched.synchronize()
    figure: int = getattr(subject.accelerator, member)()
    expect(member, isinstance(figure, int) and figure >= 0, f"returned {figure!r}, not bytes")
    for_device = getattr(subject.accelerator, member)(0)
    is_same = member == "available_memory" or abs(for_device - figure) <= _SLACK
    expect(member, is_same, f"returned {for_device} for device 0, and {figure} by default")
    return figure


@checks.add("allocated", "memory_allocated memory_stats")
def allocated(subject: Subject) -> None:
    member = "memory_allocated"
    before, statistics = _figure(subject, member), subject.accelerator.memory_stats()
    block = _block(subject)
    during = _figure(subject, member)
    rose = _BLOCK - _SLACK <= during - before <= 2 * _BLOCK
    expect(member, rose, f"moved by {during - before} bytes when {_BLOCK} were allocated")
    moved = subject.accelerator.memory_stats() != statistics
    expect("memory_stats", moved, f"did not change when {_BLOCK} bytes were allocated")
    del block
    fall = during - _figure(subject, member)
    expect(member, fall >= _BLOCK - _SLACK, f"fell by {fall} bytes when {_BLOCK} were freed")


@checks.add(
    "peak",
    "max_memory_allocated reset_peak_memory_stats reset_max_memory_allocated",
    "memory.allocated",
)
def peak(subject: Subject) -> None:
    member = "max_memory_allocated"
    for reset in ("reset_peak_memory_stats", "reset_max_memory_allocated"):
        block = _block(subject)
        high = _figure(subject, "memory_allocated")
        del block
        kept = _figure(subject, member)
        expect(member, kept >= high - _SLACK, f"returned {kept} after {high} bytes were in use")
        getattr(subject.accelerator, reset)()
        after = _figure(subject, member)
        expect(reset, after <= high - _BLOCK + _SLACK, f"left the peak at {after}, from {kept}")


@checks.add(
    "reserved",
    "memory_reserved max_memory_reserved memory_cached max_memory_cached "
    "reset_max_memory_cached empty_cache",
    "memory.allocated memory.peak",
)
def reserved(subject: Subject) -> None:
    # A vendor may reserve its whole pool at the start, so these figures need not move.
    for now, most in (
        ("memory_reserved", "max_memory_reserved"),
        ("memory_cached", "max_memory_cached"),
    ):
        block = _block(subject)
        in_use, held = _figure(subject, "memory_allocated"), _figure(subject, now)
        expect(now, held >= in_use - _SLACK, f"returned {held} while {in_use} bytes were in use")
        del block
        highest = _figure(subject, most)
        expect(most, highest >= held - _SLACK, f"returned {highest} after {held} were reserved")
    values = torch.randn(1 << 16)
    survivor = subject.put(values)
    subject.accelerator.empty_cache()
    expect_close("empty_cache", "a tensor that was in use", survivor, values)
    left = _figure(subject, "memory_reserved")
    expect("empty_cache", left <= held + _SLACK, f"raised the reserve from {held} to {left} bytes")
    subject.accelerator.reset_max_memory_cached()
    highest = _figure(subject, "max_memory_cached")
    problem = f"left the peak at {highest}, with {left} bytes reserved"
    expect("reset_max_memory_cached", highest <= left + _SLACK, problem)


@checks.add("capacity", "total_memory available_memory")
def capacity(subject: Subject) -> str:
    # Other processes move what is available, so only its bounds are certain.
    before = _figure(subject, "total_memory")
    block = _block(subject)
    total, available = _figure(subject, "total_memory"), _figure(subject, "available_memory")
    expect("total_memory", total >= block.nbytes, f"returned {total}, less than is allocated")
    expect_equal("total_memory", total, before, "after an allocation, returned")
    expect(
        "available_memory",
        _BLOCK // 1024 < available <= total - _BLOCK + _SLACK,
        f"returned {available} of {total} bytes, with {_BLOCK} allocated",
    )
    return f"{total / 2**30:.1f} GiB"


@checks.add("pool", "create_storage_pool")
def pool(subject: Subject) -> None:
    member, storages = "create_storage_pool", subject.accelerator.create_storage_pool()
    tensors = [torch.empty(length, device=subject.device) for length in (7, 40_001, 40_001, 90_001)]
    views = [tensor[3:] for tensor in tensors]
    for turn in range(3):
        for tensor in tensors:
            storages.free(tensor.untyped_storage())
            expect_equal(member, tensor.untyped_storage().nbytes(), 0, "free left a size of")
        for tensor in tensors[:: (-1) ** turn]:
            storages.allocate(tensor.untyped_storage(), tensor.nbytes)
            size = tensor.untyped_storage().nbytes()
            expect(member, size >= tensor.nbytes, f"allocate gave {size} of {tensor.nbytes} bytes")
        for index, tensor in enumerate(tensors):
            tensor.fill_(10 * turn + index)
        for index, view in enumerate(views):
            wanted = torch.full(view.shape, 10.0 * turn + index)
            expect_close(member, "a view of a storage that was given memory again", view, wanted)
    storages.free(tensors[-1].untyped_storage())
    storages.clear()
    expect_equal(member, storages.cached_bytes(), 0, "after clear, cached_bytes returned")
