"""Profiler ranges, `torch.compile`, grouped products and autocast."""

from importlib.util import find_spec

import torch

from anyzero.tools.conformance.check import Checks
from anyzero.tools.conformance.expectations import Failure, expect, expect_equal, skip_unless
from anyzero.tools.conformance.subject import Subject
from anyzero.tools.conformance.tensors import expect_close

checks = Checks("tooling")


@checks.add("ranges", "range_push range_pop")
def ranges(subject: Subject) -> None:
    accelerator, values = subject.accelerator, torch.randn(11)
    accelerator.range_push("outer")
    accelerator.range_push("inner: 100% {odd} %s", domain="anyzero", category="conformance")
    doubled = subject.put(values) * 2
    accelerator.range_pop(domain="anyzero")
    accelerator.range_pop()
    expect_close("range_push", "work inside a range", doubled, values * 2)


@checks.add("compile_backend", "get_compile_backend set_compile_backend")
def compile_backend(subject: Subject) -> None:
    accelerator = subject.accelerator
    first = accelerator.get_compile_backend()
    is_known = first in torch.compiler.list_backends(exclude_tags=())
    expect("get_compile_backend", is_known, f"returned {first!r}, which torch.compile lacks")
    for name in ("eager", first):
        accelerator.set_compile_backend(name)
        expect_equal("set_compile_backend", accelerator.get_compile_backend(), name, "left it at")
    try:
        accelerator.set_compile_backend("no such backend")
    except ValueError:
        return
    raise Failure("set_compile_backend", "accepted an unknown name; it must raise ValueError")


@checks.add("triton", "is_triton_supported prefer_triton_grouped_mm")
def triton(subject: Subject) -> None:
    supported = subject.accelerator.is_triton_supported()
    preferred = subject.accelerator.prefer_triton_grouped_mm()
    expect("prefer_triton_grouped_mm", supported or not preferred, "is true without Triton")
    skip_unless(supported, "the device has no Triton")
    expect("is_triton_supported", find_spec("triton"), "is true, but triton is not installed")


@checks.add("grouped_mm", "has_grouped_mm", "dtypes")
def grouped_mm(subject: Subject) -> str:
    floats = subject.floats()
    claimed = [name for name, dtype in floats.items() if subject.accelerator.has_grouped_mm(dtype)]
    for name in claimed:
        rows, weights = torch.randint(-2, 3, (48, 16)), torch.randint(-2, 3, (3, 32, 16))
        counts = torch.tensor([16, 0, 32])
        parts = zip(rows.split(counts.tolist()), weights, strict=True)
        wanted = torch.cat([part @ weight.T for part, weight in parts]).to(floats[name])
        subject.focus("has_grouped_mm", name)
        product = torch.nn.functional.grouped_mm(
            subject.put(rows.to(floats[name])),
            subject.put(weights.to(floats[name])).mT,
            offs=subject.put(counts.cumsum(0).int()),
        )
        expect_close("has_grouped_mm", f"a grouped product in {name}", product, wanted)
    return ", ".join(claimed) or "in no dtype"


@checks.add("autocast", "amp")
def autocast(subject: Subject) -> None:
    # On the host, because torch gives autocast to only some device types.
    with subject.accelerator.amp().autocast("cpu", dtype=torch.bfloat16):
        product = torch.ones(2, 2) @ torch.ones(2, 2)
    expect_equal("amp", product.dtype, torch.bfloat16, "under its autocast, a product is")
