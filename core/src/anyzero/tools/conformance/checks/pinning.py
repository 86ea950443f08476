"""Pinned host memory, and the ordinary memory that stands in for it."""

import mmap

import torch

from anyzero.tools.conformance.check import Checks
from anyzero.tools.conformance.expectations import expect, expect_equal, skip_unless
from anyzero.tools.conformance.subject import Subject
from anyzero.tools.conformance.tensors import expect_close, expect_on

checks = Checks("pinning", needs="devices.placement devices.synchronize")


def _expect_round_trip(subject: Subject, member: str, buffer: torch.Tensor) -> None:
    values = torch.randn(buffer.shape)
    doubled = buffer.copy_(values).to(subject.device, non_blocking=True) * 2
    buffer.copy_(doubled, non_blocking=True)
    subject.unwatched.synchronize()
    expect_close(member, "a non-blocking round trip", buffer, values * 2)


@checks.add("transfers", "has_pinned_memory allocate_pinned is_pinned")
def transfers(subject: Subject) -> None:
    accelerator = subject.accelerator
    expect("is_pinned", not accelerator.is_pinned(torch.ones(5)), "is true of ordinary memory")
    skip_unless(accelerator.has_pinned_memory(), "the device has no pinned memory")
    buffer = accelerator.allocate_pinned([100_003], torch.float32)
    expect("allocate_pinned", accelerator.is_pinned(buffer), "gave memory that is not pinned")
    subject.focus("allocate_pinned")
    _expect_round_trip(subject, "allocate_pinned", buffer)


@checks.add("buffers", "pin_memory pin_empty pin_empty_like unpin_memory", "pinning.transfers")
def buffers(subject: Subject) -> None:
    accelerator, values = subject.accelerator, torch.randn(3, 5)

    def expect_buffer(member: str, buffer: torch.Tensor, like: torch.Tensor) -> None:
        expect_on(member, buffer, torch.device("cpu"))
        expect_equal(member, (buffer.shape, buffer.dtype), (like.shape, like.dtype), "gave")
        pinned, can_pin = subject.unwatched.is_pinned(buffer), subject.unwatched.has_pinned_memory()
        expect_equal(member, pinned, can_pin, "gave memory of which is_pinned says")

    copy = accelerator.pin_memory(values.clone())
    expect_buffer("pin_memory", copy, values)
    expect_close("pin_memory", "the copy", copy, values)
    expect_buffer("pin_memory", accelerator.pin_memory(values, make_copy=False), values)
    flat = accelerator.pin_memory(values, make_copy=False, match_shape=False)
    expect_buffer("pin_memory", flat, values.flatten())
    expect_buffer("pin_empty", accelerator.pin_empty(3, 5, dtype=torch.int32), values.int())
    expect_buffer("pin_empty_like", accelerator.pin_empty_like(subject.put(values)), values)
    narrow = accelerator.pin_empty_like(values, dtype=torch.uint8)
    expect_buffer("pin_empty_like", narrow, values.byte())
    accelerator.unpin_memory(flat)
    expect_close("unpin_memory", "another pinned tensor", copy, values)


@checks.add(
    "registration",
    "register_host_memory unregister_host_memory pin_memory_alignment",
    "pinning.transfers",
)
def registration(subject: Subject) -> None:
    accelerator = subject.accelerator
    alignment = accelerator.pin_memory_alignment()
    is_power = isinstance(alignment, int) and alignment > 0 and alignment.bit_count() == 1
    expect("pin_memory_alignment", is_power, f"returned {alignment!r}, and not a power of two")
    size = max(alignment, 16 * mmap.PAGESIZE)
    memory = torch.frombuffer(mmap.mmap(-1, 2 * size), dtype=torch.uint8)
    buffer = memory[-memory.data_ptr() % alignment :][:size].view(torch.float32)
    registered = accelerator.register_host_memory(buffer.data_ptr(), size)
    skip_unless(registered, "the device cannot pin memory that already exists")
    is_pinned = subject.unwatched.is_pinned
    expect("register_host_memory", is_pinned(buffer), "returned true, but is_pinned is false")
    _expect_round_trip(subject, "register_host_memory", buffer)
    accelerator.unregister_host_memory(buffer.data_ptr())
    expect("unregister_host_memory", not is_pinned(buffer), "left the memory pinned")
