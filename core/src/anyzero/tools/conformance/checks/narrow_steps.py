"""The step on narrow state, on the device, against its reference on the host."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import cycle, product

import torch

from anyzero.hal.ops import (
    Chunk,
    NarrowStepBuilder,
    NarrowStepOp,
    NoiseOffsets,
    SegmentTable,
    StepControl,
    StepOp,
)
from anyzero.hal.ops.codec_reference import ReferenceCodec
from anyzero.hal.ops.narrow import STATE_BLOCK, state_format
from anyzero.hal.ops.narrow_reference import ReferenceNarrowStep, encode_state
from anyzero.tools.conformance.checks.op_checks import op_checks
from anyzero.tools.conformance.checks.optimizers import OPTIMIZERS, Optimizer
from anyzero.tools.conformance.expectations import expect
from anyzero.tools.conformance.subject import FLOATS, Subject
from anyzero.tools.conformance.tensors import Guarded, Tolerance, expect_close

MEMBER = NarrowStepBuilder.__name__
_STEPS = (1, 7, 2, 0, 100_000)
_SEED = 3 << 32 | 11
_CLOSE_CALLS = 0.01
"""The share of values that may be rounded the other way, since fp32 results differ a little."""
_ONE_CODE = Tolerance(relative=0.3, absolute=1e-3)


@dataclass(frozen=True)
class _Case:
    """The layout, dtypes and values of one call."""

    title: str
    optimizer: Optimizer
    dtype: str
    """Of the master, the gradient and the weights."""
    state: str
    length: int
    rows: tuple[tuple[int, int, int], ...]
    offset: int = 0
    skip: bool = False
    specials: tuple[float, ...] = ()

    def __str__(self) -> str:
        return (
            f"{self.title}: {self.optimizer.builder.name} on {self.length} elements, "
            f"{self.dtype} master, {self.state} state"
        )


def _cases(dtype: str, states: list[str], lengths: Iterable[int]) -> Iterator[_Case]:
    mixtures = list(product(OPTIMIZERS, states))
    for length, (optimizer, state) in zip(lengths, cycle(mixtures[::-1])):
        padded = length + -length % STATE_BLOCK
        yield _Case("one segment", optimizer, dtype, state, padded, ((0, length, 0),))
    rows = ((0, 70, 0), (96, 97, 1), (128, 128, 2), (128, 200, 0), (224, 471, 2), (480, 600, 1))
    odd = (math.inf, -math.inf, math.nan, 0.0, 6e4)
    for optimizer, state in mixtures:
        yield _Case("a chunk that cuts segments", optimizer, dtype, state, 512, rows, offset=32)
    for state in states:
        whole = OPTIMIZERS[0], dtype, state, 256, ((0, 251, 0),)
        yield _Case("infinities, NaN and an outlier", *whole, specials=odd)
        yield _Case("skip set", *whole, skip=True, specials=odd)


def _inputs(case: _Case) -> dict[str, torch.Tensor]:
    optimizer, dtype = case.optimizer, FLOATS[case.dtype]
    inputs = {name: torch.randn(case.length).to(dtype) for name in ("master", "weights")}
    inputs["gradient"] = optimizer.gradient(case.length).to(dtype)
    for block, special in enumerate(case.specials):
        inputs["gradient"][block * STATE_BLOCK + 5] = special
    for name, draw in zip(optimizer.reference().state_names, optimizer.state, strict=True):
        values = draw(case.length)
        is_records = case.state == "fp8"
        inputs[name] = (
            encode_state(values, state_format(name))
            if is_records
            else values.to(FLOATS[case.state])
        )
    return inputs


def _step(
    op: NarrowStepOp, step: StepOp[object], case: _Case, buffers: dict[str, torch.Tensor]
) -> None:
    device = buffers["master"].device
    chunk = Chunk(
        master=buffers["master"],
        gradient=buffers["gradient"],
        state=[buffers[name] for name in step.state_names],
        weights=buffers["weights"],
        offset=case.offset,
    )
    steps = [count for count, _ in zip(cycle(_STEPS), case.rows)]
    control = StepControl(
        segments=SegmentTable(case.rows, device),
        steps=torch.tensor(steps, dtype=torch.int32).to(device),
        scale=torch.tensor([0.37]).to(device),
        skip=torch.tensor([case.skip]).to(device),
    )
    offsets = NoiseOffsets((2**32 - 40 + 1000 * row for row in range(len(steps))), device)
    op(step, chunk, control, case.optimizer.groups, offsets, _SEED)


def _values(name: str, stored: torch.Tensor, length: int) -> torch.Tensor:
    if stored.dtype != torch.uint8:
        return stored.float()
    ReferenceCodec().decode(stored.clone(), values := torch.empty(length), state_format(name))
    return values


def _left_alone(case: _Case, is_records: bool) -> torch.Tensor:
    """Which elements must keep their values. Records hold zeros after a segment's end."""
    alone = torch.ones(case.length, dtype=torch.bool)
    for index, span, _ in SegmentTable(case.rows).within(case.offset, case.length):
        stop = span.stop + (-span.stop % STATE_BLOCK if is_records else 0)
        alone[span.start : stop] = case.skip or not _STEPS[index % len(_STEPS)]
    return alone


def _compare_one(subject: Subject, op: NarrowStepOp, case: _Case) -> None:
    subject.focus(MEMBER, str(case))
    inputs, step = _inputs(case), case.optimizer.reference()
    wanted = {name: values.clone() for name, values in inputs.items()}
    _step(ReferenceNarrowStep(), step, case, wanted)
    shift = 4 * (case.length // STATE_BLOCK % 2)
    guarded = {n: Guarded(n, values, subject.device, shift) for n, values in inputs.items()}
    _step(op, step, case, {name: buffer.tensor for name, buffer in guarded.items()})

    guarded.pop("gradient").expect_unchanged(MEMBER)
    for name, buffer in guarded.items():
        found, right = (_values(name, t, case.length) for t in (buffer.read(MEMBER), wanted[name]))
        alone = _left_alone(case, is_records=wanted[name].dtype == torch.uint8)
        before = _values(name, inputs[name], case.length)
        expect_close(MEMBER, f"{name}, where it is to be left alone,", found[alone], before[alone])
        expect_close(MEMBER, name, found, right, _ONE_CODE)
        wrong = int((right.isfinite() & ~torch.isclose(found, right, 1e-5, 1e-5)).sum())
        problem = f"rounded {wrong} of {case.length} elements of {name} unlike the reference"
        expect(MEMBER, wrong <= math.ceil(_CLOSE_CALLS * case.length), problem)
    subject.expect_no_faults(MEMBER)


def _compare(subject: Subject, op: NarrowStepOp, dtype: str, lengths: Iterable[int]) -> int:
    cases = list(_cases(dtype, [*subject.floats("fp32", "bf16"), "fp8"], lengths))
    for case in cases:
        _compare_one(subject, op, case)
    return len(cases)


checks = op_checks(NarrowStepBuilder, _compare)
