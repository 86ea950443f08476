"""Streams and events order work, and the null ones of a device without them can be used."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from anyzero.hal.accelerator.interface import priority_stream
from anyzero.tools.conformance.check import Checks
from anyzero.tools.conformance.expectations import expect, expect_equal, skip_unless
from anyzero.tools.conformance.subject import Subject
from anyzero.tools.conformance.tensors import expect_close

checks = Checks("streams", needs="devices.placement devices.synchronize")

_SIDE, _ROUNDS = 1 << 20, 24
_PAUSE = 0.03  # seconds


def _count_slowly(tensor: torch.Tensor) -> None:
    """Queue enough work that a reader who does not wait for it sees a smaller count."""
    for _ in range(_ROUNDS):
        tensor.add_(1)


def _zeros(subject: Subject) -> torch.Tensor:
    zeros = torch.zeros(_SIDE, device=subject.device)
    subject.unwatched.synchronize()
    return zeros


def _expect_counted(subject: Subject, member: str, what: str, tensor: torch.Tensor) -> None:
    expect_close(member, what, tensor, torch.full([_SIDE], float(_ROUNDS)))
    subject.unwatched.synchronize()
    subject.expect_no_faults(member)


def _expect_orders(subject: Subject, member: str, call: str, wait: Callable[[Any], object]) -> None:
    counted, side = _zeros(subject), priority_stream(subject.accelerator)
    with subject.accelerator.stream(side):
        _count_slowly(counted)
    subject.focus(member, call)
    wait(side)
    _expect_counted(subject, member, "another stream's result", counted.clone())


def _require_streams(subject: Subject) -> None:
    skip_unless(subject.unwatched.has_streams(), "the device has no streams")


@checks.add("interface", "Stream Event stream current_stream default_stream has_streams")
def interface(subject: Subject) -> None:
    accelerator = subject.accelerator
    are_real = accelerator.has_streams()
    first, side = accelerator.current_stream(), accelerator.Stream()
    expect("Stream", side != first, "returned the current stream, and not a new one")
    expect("default_stream", accelerator.default_stream() == first, "is not the first stream")
    expect("current_stream", accelerator.current_stream(0) == first, "differs for device 0")
    with accelerator.stream(side):
        inside, default = accelerator.current_stream(), accelerator.default_stream()
    expect("stream", inside == (side if are_real else first), "did not make its stream current")
    expect("stream", accelerator.current_stream() == first, "did not restore the stream before it")
    expect("default_stream", default == first, "returned the current stream inside stream()")
    subject.focus("Stream")
    side.wait_stream(first)
    first.wait_event(side.record_event())
    side.synchronize()
    event = accelerator.Event()
    event.record(side)
    event.wait(first)
    event.synchronize()
    expect_equal("Event", event.query(), True, "after synchronize, query returned")


@checks.add("stream_waits", "Stream", "streams.interface")
def stream_waits(subject: Subject) -> None:
    _require_streams(subject)
    main = subject.accelerator.current_stream()
    waits: dict[str, Callable[[Any], object]] = {
        "wait_event": lambda side: main.wait_event(side.record_event()),
        "wait_stream": main.wait_stream,
        "synchronize": lambda side: side.synchronize(),
    }
    for call, wait in waits.items():
        _expect_orders(subject, "Stream", call, wait)


@checks.add("event_waits", "Event", "streams.interface")
def event_waits(subject: Subject) -> None:
    _require_streams(subject)

    def recorded(side: Any) -> Any:
        event = subject.accelerator.Event()
        event.record(side)
        return event

    main = subject.accelerator.current_stream()
    _expect_orders(subject, "Event", "wait", lambda side: recorded(side).wait(main))
    _expect_orders(subject, "Event", "synchronize", lambda side: recorded(side).synchronize())


@checks.add("timing", "Event", "streams.interface")
def timing(subject: Subject) -> None:
    start, end = (subject.accelerator.Event(enable_timing=True) for _ in range(2))
    began = time.perf_counter()
    start.record()
    start.synchronize()
    time.sleep(_PAUSE)
    end.record()
    end.synchronize()
    elapsed, wall = start.elapsed_time(end), 1e3 * (time.perf_counter() - began)
    is_right = 1e3 * _PAUSE / 2 <= elapsed <= 2 * wall
    expect("Event", is_right, f"elapsed_time returned {elapsed:.3g} for about {wall:.3g} ms")


@checks.add("record_stream", "record_stream", "streams.interface streams.stream_waits")
def record_stream(subject: Subject) -> None:
    accelerator, total, side = subject.accelerator, _zeros(subject), subject.unwatched.Stream()
    ones = torch.ones_like(total)
    side.wait_stream(accelerator.current_stream())
    with accelerator.stream(side):
        for _ in range(_ROUNDS):
            total.add_(ones)
    accelerator.record_stream(ones, side)
    del ones
    usurper = torch.full_like(total, -1)  # an allocator that was not told gives it the same memory
    subject.unwatched.synchronize()
    del usurper
    _expect_counted(subject, "record_stream", "a sum of a tensor freed in use", total)
    _require_streams(subject)


@checks.add("threads", "is_thread_safe", "streams.interface streams.stream_waits")
def threads(subject: Subject) -> None:
    skip_unless(subject.accelerator.is_thread_safe(), "only one thread may use the device")
    accelerator, counted = subject.unwatched, _zeros(subject)
    index, first, side = (
        accelerator.current_device(),
        accelerator.current_stream(),
        accelerator.Stream(),
    )

    with ThreadPoolExecutor(1, initializer=accelerator.set_device, initargs=(index,)) as thread:
        inside = thread.submit(accelerator.stream, side).result()
        thread.submit(inside.__enter__).result()
        thread.submit(_count_slowly, counted).result()
        is_kept = accelerator.current_stream() == first
        thread.submit(side.synchronize).result()
        thread.submit(inside.__exit__, None, None, None).result()
    expect("is_thread_safe", is_kept, "is true, but one thread's stream() changes another's")
    _expect_counted(subject, "is_thread_safe", "another thread's result", counted)


@checks.add(
    "claims",
    "is_synchronized_device use_host_timers resolves_data_dependency handles_memory_backpressure",
    "streams.interface",
)
def claims(subject: Subject) -> None:
    accelerator = subject.accelerator
    if is_synchronized := accelerator.is_synchronized_device():
        counted = _zeros(subject)
        _count_slowly(counted)
        unawaited = counted.to("cpu", non_blocking=True)
        _expect_counted(subject, "is_synchronized_device", "a result read at once", unawaited)
    for member in ("use_host_timers", "resolves_data_dependency", "handles_memory_backpressure"):
        claim = getattr(accelerator, member)()
        expect(member, isinstance(claim, bool), f"returned {claim!r}, and not a bool")
        expect(member, claim or not is_synchronized, "is false on a synchronized device")
    if accelerator.resolves_data_dependency():
        _expect_orders(subject, "resolves_data_dependency", "with no wait", lambda side: None)
