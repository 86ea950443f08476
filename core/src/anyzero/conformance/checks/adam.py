"""The Adam op on the device against its reference on the host."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import cycle, pairwise

import torch

from anyzero.conformance.checks.op_checks import DTYPES, op_checks
from anyzero.conformance.subject import FLOATS, Subject
from anyzero.conformance.tensors import Guarded, Tolerance, expect_close
from anyzero.ops import AdamBuilder, AdamGroup, AdamOp, Chunk, SegmentTable, StepControl
from anyzero.ops.reference import ReferenceAdam

MEMBER = AdamBuilder.__name__
TOLERANCE = Tolerance(relative=1e-5, absolute=1e-5)

# Large rates, decays and epsilons, so that a mistake in any term outgrows the tolerance.
_GROUPS = (
    AdamGroup(lr=0.05, eps=0.1, weight_decay=0.1),
    AdamGroup(lr=0.02, beta1=0.8, beta2=0.95, weight_decay=0.3, decoupled=False),
    AdamGroup(lr=0.03, beta1=0.0, beta2=0.9, eps=1e-3, bias_correction=False),
)
_STEPS = (1, 7, 2, 0, 100_000)


@dataclass(frozen=True)
class _Case:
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

    def __str__(self) -> str:
        return (
            f"{self.title}: {self.length} elements, {self.shift} off alignment, "
            f"{self.gradient} gradient, {self.weights or 'no'} weights"
        )


def _cases(dtype: str, usable: Iterable[str], lengths: Iterable[int]) -> Iterator[_Case]:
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


def _step(op: AdamOp, case: _Case, buffers: dict[str, torch.Tensor]) -> None:
    device = buffers["master"].device
    steps = [step for step, _ in zip(cycle(_STEPS), case.rows)]
    chunk = Chunk(
        master=buffers["master"],
        gradient=buffers["gradient"],
        state=[buffers["the first moment"], buffers["the second moment"]],
        weights=buffers.get("weights"),
        offset=case.offset,
    )
    control = StepControl(
        segments=SegmentTable(case.rows, device),
        steps=torch.tensor(steps, dtype=torch.int32).to(device),
        scale=torch.tensor([case.scale]).to(device),
        skip=torch.tensor([case.skip]).to(device),
    )
    op(chunk, control, _GROUPS)


def _inputs(case: _Case) -> dict[str, torch.Tensor]:
    inputs = {
        "master": torch.randn(case.length),
        "the first moment": torch.randn(case.length),
        "the second moment": torch.rand(case.length) + 0.05,
        "gradient": torch.randn(case.length).to(FLOATS[case.gradient]),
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


def _compare_one(subject: Subject, op: AdamOp, case: _Case) -> None:
    subject.focus(MEMBER, str(case))
    inputs, updated = _inputs(case), _updated(case)
    wanted = {name: values.clone() for name, values in inputs.items()}
    _step(ReferenceAdam(), case, wanted)
    # The gradient is off by a different amount, as a slice of another buffer would be.
    guarded = {
        name: Guarded(name, values, subject.device, case.shift * (1 + (name == "gradient")))
        for name, values in inputs.items()
    }
    _step(op, case, {name: buffer.tensor for name, buffer in guarded.items()})

    guarded.pop("gradient").expect_unchanged(MEMBER)
    found = {name: buffer.read(MEMBER) for name, buffer in guarded.items()}
    for name, values in found.items():
        outside = torch.where(updated, inputs[name], values)
        expect_close(MEMBER, f"{name}, where it is to be left alone,", outside, inputs[name])
        if name == "weights":
            rounded = torch.where(updated, found["master"].to(values.dtype), values)
            expect_close(MEMBER, "weights, as master rounded to nearest,", values, rounded)
        else:
            expect_close(MEMBER, name, values, wanted[name], TOLERANCE)
    subject.expect_no_faults(MEMBER)


def _compare(subject: Subject, op: AdamOp, dtype: str, lengths: Iterable[int]) -> int:
    cases = list(_cases(dtype, subject.floats(*DTYPES), lengths))
    for case in cases:
        _compare_one(subject, op, case)
    return len(cases)


checks = op_checks(AdamBuilder, _compare)
