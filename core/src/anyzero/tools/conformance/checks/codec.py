"""The block codec on the device against its reference on the host."""

import math
from collections.abc import Iterable, Iterator
from itertools import cycle

import torch

from anyzero.hal.ops import BlockFormat, CodecBuilder, CodecOp
from anyzero.hal.ops.codec import ELEMENTS
from anyzero.hal.ops.codec_reference import ReferenceCodec
from anyzero.tools.conformance.checks.op_checks import op_checks
from anyzero.tools.conformance.expectations import expect
from anyzero.tools.conformance.subject import FLOATS, Subject
from anyzero.tools.conformance.tensors import Guarded, Tolerance, expect_close

MEMBER = CodecBuilder.__name__
_BLOCK_SIZES = (32, 96, 128, 4096)
_OFFSET = 2**32 - 40
_CLOSE_CALLS = 0.01
"""The share of values that may take the other code, since devices divide a little differently."""


def _cases(lengths: Iterable[int]) -> Iterator[tuple[str, torch.Tensor, BlockFormat]]:
    """Each length is tried in one format, and each format with the values that are hard."""
    for length, element, size in zip(lengths, cycle(ELEMENTS), cycle(_BLOCK_SIZES)):
        yield "finite", torch.randn(length), BlockFormat(element, size)
    for element in ELEMENTS:
        blocks = torch.randn(8, 64) * torch.rand(8, 64) ** 8
        blocks[0] = 0
        blocks[1:5, 37] = torch.tensor([math.inf, -math.inf, math.nan, 6e4])
        yield "zeros, infinities, NaN, outlier", blocks.view(-1)[:-3], BlockFormat(element, 64)


def _check_encoding(
    subject: Subject, op: CodecOp, values: torch.Tensor, format: BlockFormat, seed: int | None
) -> torch.Tensor:
    """Returns the reference's records."""
    reference, shift = ReferenceCodec(), len(values) % 2
    wanted = torch.zeros(format.nbytes(len(values)), dtype=torch.uint8)
    source = Guarded("values", values, subject.device, shift)
    encoded = Guarded("encoded", wanted, subject.device, shift)
    reference.encode(values, wanted, format, seed=seed, offset=_OFFSET)
    op.encode(source.tensor, encoded.tensor, format, seed=seed, offset=_OFFSET)
    source.expect_unchanged(MEMBER)
    ours, theirs = torch.empty(2, len(values))
    reference.decode(wanted, ours, format)
    reference.decode(encoded.read(MEMBER), theirs, format)
    is_finite = ours.isfinite()
    expect_close(MEMBER, "which encoded values are finite", theirs.isfinite(), is_finite)
    wrong = int((is_finite & ~torch.isclose(theirs, ours, rtol=1e-4, atol=0)).sum())
    problem = f"encoded {wrong} of {len(values)} values unlike the reference"
    expect(MEMBER, wrong <= _CLOSE_CALLS * len(values), problem)
    return wanted


def _check_decoding(
    subject: Subject, op: CodecOp, records: torch.Tensor, old: torch.Tensor, format: BlockFormat
) -> None:
    limit, shift = Tolerance(2 * torch.finfo(old.dtype).eps, 1e-6), len(old) % 2
    for factor, add in ((1.0, False), (0.03, True)):
        wanted = old.clone()
        encoded = Guarded("encoded", records, subject.device, shift)
        decoded = Guarded("values", old, subject.device, shift)
        ReferenceCodec().decode(records, wanted, format, factor=factor, add=add)
        op.decode(encoded.tensor, decoded.tensor, format, factor=factor, add=add)
        encoded.expect_unchanged(MEMBER)
        what = "the sum with the decoded tensor" if add else "the decoded tensor"
        expect_close(MEMBER, what, decoded.read(MEMBER), wanted, limit)


def _compare(subject: Subject, op: CodecOp, dtype: str, lengths: Iterable[int]) -> int:
    cases = list(_cases(lengths))
    for title, wide, format in cases:
        values = wide.to(FLOATS[dtype])
        about = (
            f"{len(values)} {dtype} values as {format.element}, in blocks of {format.block_size}"
        )
        subject.focus(MEMBER, f"{title}: {about}, rounded stochastically")
        _check_encoding(subject, op, values, format, seed=7)
        subject.focus(MEMBER, f"{title}: {about}")
        records = _check_encoding(subject, op, values, format, seed=None)
        _check_decoding(subject, op, records, torch.rand_like(values), format)
        subject.expect_no_faults(MEMBER)
    return len(cases)


checks = op_checks(CodecBuilder, _compare)
