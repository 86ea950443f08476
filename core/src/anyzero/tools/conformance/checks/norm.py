"""The norm op on the device against its reference on the host."""

import math
from collections.abc import Iterable, Iterator
from itertools import product

import torch

from anyzero.hal.ops import NormBuilder, NormOp
from anyzero.hal.ops.reference import ReferenceNorm
from anyzero.tools.conformance.checks.op_checks import op_checks
from anyzero.tools.conformance.subject import FLOATS, Subject
from anyzero.tools.conformance.tensors import Guarded, Tolerance, expect_close

MEMBER = NormBuilder.__name__
TOLERANCE = Tolerance(relative=1e-4)


def _cases(dtype: torch.dtype, lengths: Iterable[int]) -> Iterator[tuple[str, torch.Tensor, int]]:
    for length, shift in product(lengths, (0, 1)):
        values = torch.randn(length)
        values[:1] = values[-1:] = 30  # so that losing either end shows, however long it is
        yield "finite", values.to(dtype), shift
    for special, place in product((math.inf, -math.inf, math.nan), (0, 70, -1)):
        values = torch.randn(131).to(dtype)
        values[place] = special
        yield f"{special} at index {place}", values, 3
    yield "all NaN", torch.full([70_001], math.nan, dtype=dtype), 0
    yield "squares beyond fp16", torch.full([131], 6e4, dtype=dtype), 0
    yield "finite, but the largest", torch.full([131], torch.finfo(dtype).max, dtype=dtype), 0


def _compare(subject: Subject, op: NormOp, dtype: str, lengths: Iterable[int]) -> int:
    cases = list(_cases(FLOATS[dtype], lengths))
    for title, values, shift in cases:
        subject.focus(MEMBER, f"{title}: {len(values)} {dtype} elements, {shift} off alignment")
        wanted = torch.tensor([5.0, 2.0])  # not zeros, because the op adds to them
        totals = Guarded("totals", wanted.clone(), subject.device, shift)
        guarded = Guarded("values", values, subject.device, shift)
        ReferenceNorm()(values, wanted)
        op(guarded.tensor, totals.tensor)
        guarded.expect_unchanged(MEMBER)
        found = totals.read(MEMBER)
        expect_close(MEMBER, "the sum of squares", found[0], wanted[0], TOLERANCE)
        expect_close(MEMBER, "the non-finite count", found[1], wanted[1])
        subject.expect_no_faults(MEMBER)
    return len(cases)


checks = op_checks(NormBuilder, _compare)
