"""Each op timed against its reference, and each collective against a plain copy."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from anyzero.hal.ops import BlockFormat, Chunk, CodecOp, SegmentTable, StepControl
from anyzero.hal.ops.codec_reference import ReferenceCodec
from anyzero.hal.ops.reference import ReferenceNorm
from anyzero.tools.conformance.calls import Form, Trial
from anyzero.tools.conformance.check import Checks
from anyzero.tools.conformance.checks.builders import native_op
from anyzero.tools.conformance.checks.collectives import MEMBERS
from anyzero.tools.conformance.checks.optimizers import OPTIMIZERS, Optimizer
from anyzero.tools.conformance.expectations import skip_unless
from anyzero.tools.conformance.plan import BENCH
from anyzero.tools.conformance.results import Timing
from anyzero.tools.conformance.subject import Subject

checks = Checks(BENCH, needs="devices.placement devices.synchronize")

_OP_ELEMENTS, _MESSAGE_ELEMENTS = 1 << 23, 1 << 22
_REPEATS = 5  # fixed, because every rank must make the same calls


def _seconds(subject: Subject, work: Callable[[], object]) -> float:
    durations = []
    for _ in range(1 + _REPEATS):
        subject.unwatched.synchronize()
        began = time.perf_counter()
        work()
        subject.unwatched.mark_step()
        subject.unwatched.synchronize()
        durations.append(time.perf_counter() - began)
    return statistics.median(durations[1:])  # the first call warms up


def _against_reference(
    subject: Subject, op: Callable[..., None], reference: Callable[..., None], *arguments: object
) -> Timing:
    seconds, baseline = (_seconds(subject, partial(each, *arguments)) for each in (op, reference))
    return Timing(seconds, "the reference", baseline, _OP_ELEMENTS)


def _gradient(subject: Subject) -> torch.Tensor:
    dtype = subject.floats("bf16").get("bf16", torch.float32)
    return torch.full([_OP_ELEMENTS], 0.5, dtype=dtype, device=subject.device)


def step(optimizer: Optimizer, subject: Subject) -> Timing:
    op, gradient = native_op(subject, optimizer.member), _gradient(subject)
    master = torch.ones(_OP_ELEMENTS, device=subject.device)
    state = [master.clone() for _ in op.state_names]
    chunk = Chunk(master=master, gradient=gradient, state=state, weights=gradient.clone())
    control = StepControl(
        segments=SegmentTable([(0, _OP_ELEMENTS, 0)], subject.device),
        steps=subject.put(torch.tensor([2], dtype=torch.int32)),
        scale=subject.put(torch.ones(1)),
        skip=subject.put(torch.zeros(1, dtype=torch.bool)),
    )
    return _against_reference(subject, op, optimizer.reference(), chunk, control, optimizer.groups)


for _optimizer in OPTIMIZERS:
    _name = _optimizer.builder.name
    checks.add(_name, _optimizer.member, f"ops.builders ops.{_name}")(partial(step, _optimizer))


@checks.add("norm", "NormBuilder", "ops.builders ops.norm")
def norm(subject: Subject) -> Timing:
    op, totals = native_op(subject, "NormBuilder"), subject.put(torch.zeros(2))
    return _against_reference(subject, op, ReferenceNorm(), _gradient(subject), totals)


@checks.add("codec", "CodecBuilder", "ops.builders ops.codec")
def codec(subject: Subject) -> Timing:
    values, format = _gradient(subject), BlockFormat("int8")
    encoded = torch.empty(format.nbytes(_OP_ELEMENTS), dtype=torch.uint8, device=subject.device)

    def round_trip(op: CodecOp) -> None:
        op.encode(values, encoded, format)
        op.decode(encoded, values, format)

    ops = native_op(subject, "CodecBuilder"), ReferenceCodec()
    return _against_reference(subject, *(partial(round_trip, op) for op in ops))


def collective(member: str, subject: Subject) -> Timing:
    skip_unless(member != "send" or subject.ranks > 1, "one rank has nobody to send to")
    parts = 1 if member in ("all_reduce", "broadcast", "send") else subject.ranks
    trial = Trial(subject, Form(member, length=_MESSAGE_ELEMENTS // parts))
    whole = max(trial.input, trial.output, key=torch.numel)

    def call() -> None:
        trial.start()
        trial.wait()

    subject.exchange("ready")
    seconds = _seconds(subject, call)
    baseline = _seconds(subject, partial(torch.empty_like(whole).copy_, whole))
    return Timing(seconds, "a plain copy", baseline, whole.numel())


for _member in (*MEMBERS, "send"):
    checks.add(_member, _member, "collectives", on_all_ranks=True)(partial(collective, _member))
