"""Each dtype that the backend declares really computes."""

from functools import partial

import torch

from anyzero.tools.conformance.check import Checks
from anyzero.tools.conformance.expectations import expect, expect_equal, skip_unless
from anyzero.tools.conformance.subject import FLOATS, Subject
from anyzero.tools.conformance.tensors import Tolerance, expect_close, expect_on

checks = Checks("dtypes")

_CONSTRUCTORS = {
    "BFloat16Tensor": torch.bfloat16,
    "ByteTensor": torch.uint8,
    "DoubleTensor": torch.float64,
    "FloatTensor": torch.float32,
    "HalfTensor": torch.float16,
    "IntTensor": torch.int32,
    "LongTensor": torch.int64,
}


def computes(name: str, member: str, subject: Subject) -> None:
    declared = getattr(subject.accelerator, member)()
    skip_unless(declared, f"the device has no {name}")
    subject.focus(member, f"it declares {name}")
    dtype = FLOATS[name]
    facts = torch.finfo(dtype)

    # A device that quietly stores a narrower type loses the last bit, or the range.
    edges = torch.tensor([1 + facts.eps, facts.max / 2, -facts.tiny], dtype=dtype)
    expect_close(member, "a doubling on the device", subject.put(edges) * 2, edges * 2)
    values = torch.randn(1001)
    expect_close(member, "a cast on the device", subject.put(values).to(dtype), values.to(dtype))

    # Small whole numbers multiply exactly in any order, on any matrix unit.
    left, right = (torch.randint(-2, 3, shape).to(dtype) for shape in ((5, 17), (17, 7)))
    weight = subject.put(left).requires_grad_()
    product = weight @ subject.put(right)
    product.sum().backward()
    expect_close(member, "a matrix product", product, (left.double() @ right.double()).to(dtype))
    assert weight.grad is not None
    expect_close(member, "a gradient", weight.grad, right.sum(1).expand(5, 17))
    rounded, limit = values.to(dtype), Tolerance(16 * facts.eps, 16 * facts.eps)
    expect_close(member, "tanh", subject.put(rounded).tanh(), rounded.tanh(), limit)


for _name in FLOATS:
    _member = "supported_dtypes" if _name == "fp32" else f"is_{_name}_supported"
    checks.add(_name, _member)(partial(computes, _name, _member))


@checks.add("declarations", "supported_dtypes preferred_dtype")
def declarations(subject: Subject) -> None:
    listed = subject.accelerator.supported_dtypes()
    expect("supported_dtypes", torch.float32 in listed, f"returned {listed}, without float32")
    for name, dtype in FLOATS.items():
        flag = f"is_{name}_supported"
        declared = name == "fp32" or getattr(subject.unwatched, flag)()
        agrees = (dtype in listed) == declared or (name == "fp64" and declared)
        expect("supported_dtypes", agrees, f"returned {listed}, but {flag}() is {declared}")
    preferred = subject.accelerator.preferred_dtype()
    expect("preferred_dtype", preferred in listed, f"returned {preferred}, which is not supported")


@checks.add("quantization", "supported_subchannel_quantization_formats")
def quantization(subject: Subject) -> None:
    formats = subject.accelerator.supported_subchannel_quantization_formats()
    are_names = not isinstance(formats, str) and all(isinstance(name, str) for name in formats)
    problem = f"returned {formats!r}, and not a tuple of names"
    expect("supported_subchannel_quantization_formats", are_names, problem)


@checks.add("constructors", " ".join(_CONSTRUCTORS))
def constructors(subject: Subject) -> None:
    usable = subject.floats().values()
    for member, dtype in _CONSTRUCTORS.items():
        construct = getattr(subject.accelerator, member)
        if dtype in usable or not dtype.is_floating_point:
            made = construct([1, 2, 3])
            expect_on(member, made, subject.device)
            expect_close(member, "the tensor", made, torch.tensor([1, 2, 3], dtype=dtype))
            expect_equal(member, tuple(construct(2, 3).shape), (2, 3), "gave the shape")
