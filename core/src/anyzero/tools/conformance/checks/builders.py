"""Op builders are found, load, and say why when they load the reference."""

from importlib import import_module
from typing import Any

from anyzero.hal import ops
from anyzero.hal.ops.builders import DEEPSPEED_NAMES
from anyzero.tools.conformance.check import Checks
from anyzero.tools.conformance.expectations import Failure, Skip, expect, expect_equal
from anyzero.tools.conformance.subject import Subject

checks = Checks("ops")

_CONTRACTS = {
    ops.AdamBuilder: ops.AdamOp,
    ops.LionBuilder: ops.LionOp,
    ops.AdagradBuilder: ops.AdagradOp,
    ops.SgdBuilder: ops.SgdOp,
    ops.NarrowStepBuilder: ops.NarrowStepOp,
    ops.NormBuilder: ops.NormOp,
    ops.CodecBuilder: ops.CodecOp,
    ops.AsyncIOBuilder: ops.AsyncIOOp,
}


def _builder(subject: Subject, name: str) -> ops.OpBuilder[Any]:
    if (builder := subject.accelerator.create_op_builder(name)) is None:
        raise Failure("create_op_builder", f"returned None for {name}")
    subject.focus(name, "while loading")
    return builder


def native_op(subject: Subject, name: str) -> Any:
    builder = _builder(subject, name)
    if reason := builder.incompatibility():
        raise Skip(f"there is no native {builder.name} op: {reason}")
    return builder.load()


@checks.add("builders", "op_builder_dir get_op_builder create_op_builder")
def builders(subject: Subject) -> None:
    accelerator = subject.accelerator
    import_module(accelerator.op_builder_dir())
    for generic, contract in _CONTRACTS.items():
        name = generic.__name__
        found = accelerator.get_op_builder(name)
        expect("get_op_builder", found and issubclass(found, generic), f"gave {found} for {name}")
        builder = _builder(subject, name)
        expect_equal("create_op_builder", type(builder), found, "made a")
        op = builder.load()
        expect(name, isinstance(op, contract), f"loaded {op!r}, which is no {contract.__name__}")
        reason = builder.incompatibility()
        expect(name, reason is None or reason.strip(), "has no native op, and does not say why")
        expect_equal(name, builder.is_compatible(), reason is None, "is_compatible returned")
    for old, name in DEEPSPEED_NAMES.items():
        found, wanted = accelerator.get_op_builder(old), accelerator.get_op_builder(name)
        expect_equal("get_op_builder", found, wanted, f"for {old}, returned")
    for member in ("get_op_builder", "create_op_builder"):
        unknown = getattr(accelerator, member)("NoSuchBuilder")
        expect_equal(member, unknown, None, "for an unknown name, returned")


@checks.add("sources", "build_extension")
def sources(subject: Subject) -> None:
    if (build := subject.accelerator.build_extension()) is None:
        raise Skip("the backend has no kernels to compile")
    project = build.source_dir / "CMakeLists.txt"
    expect("build_extension", project.is_file(), f"names {project}, which was not installed")
    expect("build_extension", build.package_dir.is_dir(), f"{build.package_dir} is not a folder")
