"""The file I/O op against Python's own reads and writes."""

import tempfile
from itertools import product
from pathlib import Path

import torch

from anyzero.hal.ops import AsyncIOBuilder, AsyncIOOp
from anyzero.tools.conformance.check import Checks
from anyzero.tools.conformance.checks.builders import native_op
from anyzero.tools.conformance.expectations import Failure
from anyzero.tools.conformance.subject import Subject
from anyzero.tools.conformance.tensors import Guarded, expect_close

MEMBER = AsyncIOBuilder.__name__
_LENGTHS = (0, 1, 4095, 4096, 70_001, (2 << 20) + 5)
_OFFSETS = (0, 4001, 65_536)
_HOST = torch.device("cpu")

checks = Checks(f"ops.{AsyncIOBuilder.name}", needs="ops.builders")


def _round_trip(op: AsyncIOOp, path: Path, length: int, offset: int) -> None:
    wanted = torch.randint(256, [offset + length + 5000], dtype=torch.uint8)
    path.write_bytes(bytes(wanted.tolist()))
    span = slice(offset, offset + length)
    with op.open(path, writable=True) as file:
        target = Guarded("the tensor", torch.zeros_like(wanted[span]), _HOST, offset % 7)
        op.read(target.tensor, file, offset).wait()
        expect_close(MEMBER, "what was read", target.read(MEMBER), wanted[span])
        source = Guarded("the tensor", wanted[span].bitwise_not_(), _HOST, offset % 7)
        op.write(source.tensor, file, offset).wait()
        source.expect_unchanged(MEMBER)
    found = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
    expect_close(MEMBER, "the file", found, wanted)


def _compare(subject: Subject, op: AsyncIOOp) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for length, offset in product(_LENGTHS, _OFFSETS):
            subject.focus(MEMBER, f"{length} bytes at offset {offset}")
            _round_trip(op, Path(folder, "data"), length, offset)
        subject.focus(MEMBER, "a read past the end")
        with op.open_temporary(folder) as file:
            op.write(torch.ones(5000), file).wait()
            handle = op.read(torch.empty(5001), file)
            try:
                handle.wait()
            except OSError:
                return
    raise Failure(MEMBER, "raised no OSError for a short read")


@checks.add("native", MEMBER)
def native(subject: Subject) -> None:
    _compare(subject, native_op(subject, MEMBER))


@checks.add("reference", MEMBER)
def reference(subject: Subject) -> None:
    _compare(subject, AsyncIOBuilder().load_reference())
