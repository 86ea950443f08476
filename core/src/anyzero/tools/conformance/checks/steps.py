"""Each optimizer's step on the device against its reference on the host."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle, pairwise
from typing import Any

import torch

from anyzero.hal.ops import Chunk, SegmentTable, StepControl, StepOp
from anyzero.tools.conformance.checks.op_checks import DTYPES, op_checks
from anyzero.tools.conformance.checks.optimizers import OPTIMIZERS, Optimizer
from anyzero.tools.conformance.subject import FLOATS, Subject
from anyzero.tools.conformance.tensors import Guarded, Tolerance, expect_close

TOLERANCE = Tolerance(relative=1e-5, absolute=1e-5)
_STEPS = (1, 7, 2, 0, 100_000)


@dataclass(frozen=True)
class _Case:
    """The layout, dtypes and values of one call of a step op."""

    title: str
    length: int
    gradient: str
    weights: str | None
    rows: tuple[tuple[int, int, int], ...]
    shift: int = 0
    offset: int = 0
    scale: float = 0.37
    skip: bool = False
    specials: tuple[float, ...] = ()
    has_state: bool = True

    def __str__(self) -> str:
        return (
            f"{self.title}: {self.length} elements, {self.shift} off alignment, "
            f"{self.gradient} gradient, {self.weights or 'no'} weights"
        )


def _cases(
    optimizer: Optimizer, dtype: str, usable: Iterable[str], lengths: Iterable[int]
) -> Iterator[_Case]:
    for length, shift in zip(lengths, cycle((0, 1, 3))):
        yield _Case("one segment", length, dtype, dtype, ((0, length, 0),), shift)
    edges = (2, 3, 20, 20, 87, 300, 333, 700, 1000)
    # Every other segment stops short of the next, which leaves gaps.
    rows = tuple((a, b - i % 2, i % 3) for i, (a, b) in enumerate(pairwise(edges)))
    for shift, weights in enumerate([None, *usable]):
        yield _Case("segments with gaps", 1003, dtype, weights, rows, shift)
    yield _Case("a chunk that cuts segments", 401, dtype, dtype, rows, shift=1, offset=11)
    yield _Case("a segment longer than the chunk", 37, dtype, dtype, ((0, 99, 0),), offset=5)
    yield _Case("no segments", 33, dtype, dtype, ())
    whole, odd = ((0, 131, 0),), (math.inf, -math.inf, math.nan, 0.0)
    yield _Case("infinities and NaNs", 131, dtype, dtype, whole, specials=odd)
    yield _Case("skip set", 131, dtype, dtype, whole, skip=True, scale=math.nan, specials=odd)
    yield _Case("scaled loss", 131, dtype, dtype, whole, scale=2**-15, specials=(6e4, -6e4))
    if not optimizer.reference().needs_state(optimizer.groups[-1:]):
        yield _Case("no state", 131, dtype, dtype, whole, has_state=False)


def _step(
    optimizer: Optimizer, op: StepOp[Any], case: _Case, buffers: dict[str, torch.Tensor]
) -> None:
    device = buffers["master"].device
    steps = [step for step, _ in zip(cycle(_STEPS), case.rows)]
    chunk = Chunk(
        master=buffers["master"],
        gradient=buffers["gradient"],
        state=[buffers[name] for name in op.state_names if case.has_state],
        weights=buffers.get("weights"),
        offset=case.offset,
    )
    control = StepControl(
        segments=SegmentTable(case.rows, device),
        steps=torch.tensor(steps, dtype=torch.int32).to(device),
        scale=torch.tensor([case.scale]).to(device),
        skip=torch.tensor([case.skip]).to(device),
    )
    op(chunk, control, optimizer.groups if case.has_state else optimizer.groups[-1:])


def _inputs(optimizer: Optimizer, case: _Case) -> dict[str, torch.Tensor]:
    state = zip(optimizer.reference().state_names, optimizer.state, strict=True)
    inputs = {
        "master": torch.randn(case.length),
        **{name: draw(case.length) for name, draw in state},
        "gradient": optimizer.gradient(case.length).to(FLOATS[case.gradient]),
    }
    for index, special in enumerate(case.specials):  # in the vector loop and in its tail
        inputs["gradient"][[5 * index, -1 - index]] = special
    if case.weights:
        inputs["weights"] = torch.randn(case.length).to(FLOATS[case.weights])
    return inputs


def _updated(case: _Case) -> torch.Tensor:
    updated = torch.zeros(case.length, dtype=torch.bool)
    for index, span, _ in SegmentTable(case.rows).within(case.offset, case.length):
        updated[span] = _STEPS[index % len(_STEPS)] > 0 and not case.skip
    return updated


def _compare_one(optimizer: Optimizer, subject: Subject, op: StepOp[Any], case: _Case) -> None:
    member = optimizer.member
    subject.focus(member, str(case))
    inputs, updated = _inputs(optimizer, case), _updated(case)
    wanted = {name: values.clone() for name, values in inputs.items()}
    _step(optimizer, optimizer.reference(), case, wanted)
    # The gradient is off by a different amount, as a slice of another buffer would be.
    guarded = {
        name: Guarded(name, values, subject.device, case.shift * (1 + (name == "gradient")))
        for name, values in inputs.items()
    }
    _step(optimizer, op, case, {name: buffer.tensor for name, buffer in guarded.items()})

    guarded.pop("gradient").expect_unchanged(member)
    found = {name: buffer.read(member) for name, buffer in guarded.items()}
    for name, values in found.items():
        outside = torch.where(updated, inputs[name], values)
        expect_close(member, f"{name}, where it is to be left alone,", outside, inputs[name])
        if name == "weights":
            rounded = torch.where(updated, found["master"].to(values.dtype), values)
            expect_close(member, "weights, as master rounded to nearest,", values, rounded)
        else:
            expect_close(member, name, values, wanted[name], TOLERANCE)
    subject.expect_no_faults(member)


def _compare(
    optimizer: Optimizer, subject: Subject, op: StepOp[Any], dtype: str, lengths: Iterable[int]
) -> int:
    cases = list(_cases(optimizer, dtype, subject.floats(*DTYPES), lengths))
    for case in cases:
        _compare_one(optimizer, subject, op, case)
    return len(cases)


checks = [op_checks(each.builder, partial(_compare, each)) for each in OPTIMIZERS]
