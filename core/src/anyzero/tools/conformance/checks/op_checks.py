"""The checks that every op gets, given a way to compare an implementation with the reference."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from anyzero.hal.ops import OpBuilder
from anyzero.tools.conformance.check import Checks
from anyzero.tools.conformance.checks.builders import native_op
from anyzero.tools.conformance.subject import Subject

DTYPES = ("fp32", "bf16", "fp16")
_LENGTHS = (0, 1, 3, 8, 15, 17, 63, 64, 65, 255, 1023, 4099, 200_003)


def op_checks(
    builder: type[OpBuilder[Any]], compare: Callable[[Subject, Any, str, Iterable[int]], int]
) -> Checks:
    """`compare` takes an op, a dtype's name and lengths, and returns how many cases it ran."""
    member = builder.__name__
    checks = Checks(f"ops.{builder.name}", needs="devices.placement dtypes.fp32 ops.builders")

    def native(dtype: str, subject: Subject) -> str:
        subject.require(dtype)
        return f"{compare(subject, native_op(subject, member), dtype, _LENGTHS)} cases"

    for name in DTYPES:
        checks.add(name, member, f"dtypes.{name}")(partial(native, name))

    @checks.add("reference", member)
    def reference(subject: Subject) -> str:
        """The reference is every backend's fallback, so it too must work on the device."""
        usable = subject.floats(*DTYPES)
        for dtype in usable:
            compare(subject, builder().load_reference(), dtype, [65])
        return ", ".join(usable)

    return checks
