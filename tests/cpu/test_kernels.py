"""The native kernels match their references on every SIMD path that this machine has."""

import dataclasses
import math
import sys
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from anyzero.errors import ConfigError
from anyzero.ops import AdamGroup, Chunk, SegmentTable, StepControl, TorchFusedAdam
from anyzero.tools.conformance.checks.optimizers import OPTIMIZERS
from anyzero_cpu import builders, native
from anyzero_cpu.builders import AdamBuilder, NormBuilder

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
LENGTHS = [*range(36), 63, 64, 65, 2047, 2049, 65_537, 200_003]
GROUPS = {each.builder.name: each.groups for each in OPTIMIZERS}
GUARD = 19


@pytest.fixture(params=native.SIMD_PATHS)
def path(request, monkeypatch):
    if request.param not in [path.name for path in native.load().usable_paths()]:
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setenv(native.SIMD_VARIABLE, request.param)
    assert AdamBuilder().load().simd_path == request.param
    return request.param


every_rule = pytest.mark.parametrize(
    "builder",
    [getattr(builders, each.member) for each in OPTIMIZERS],
    ids=lambda builder: builder.name,
)


def control_for(rows, steps, skip=False):
    return StepControl(
        segments=SegmentTable(rows),
        steps=torch.tensor(steps, dtype=torch.int32),
        scale=torch.tensor([0.7]),
        skip=torch.tensor([skip]),
    )


def buffers(length, gradient_dtype=torch.float32, weights_dtype=torch.float32):
    """master, gradient, mean, square and weights, with an odd number of guards on each side."""
    generator = torch.Generator().manual_seed(length)
    master, gradient, mean, square, weights = torch.randn(
        5, length + 2 * GUARD, generator=generator
    )
    return [master, gradient.to(gradient_dtype), mean, square.abs(), weights.to(weights_dtype)]


def stepped(op, given_buffers, control, span=slice(None), offset=0):
    copies = [buffer.clone() for buffer in given_buffers]
    master, gradient, *state, weights = (copy[GUARD:-GUARD][span] for copy in copies)
    state = state[:1] if op.rule in ("lion", "sgd") else state[-len(op.state_names) :]
    chunk = Chunk(master=master, gradient=gradient, state=state, weights=weights, offset=offset)
    op(chunk, control, GROUPS[op.rule])
    return copies


def assert_step_matches(builder, given_buffers, *arguments):
    actual = stepped(builder().load_native(), given_buffers, *arguments)
    expected = stepped(builder().load_reference(), given_buffers, *arguments)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    for after, before in zip(actual, given_buffers, strict=True):
        assert torch.equal(after[:GUARD], before[:GUARD])
        assert torch.equal(after[-GUARD:], before[-GUARD:])


@pytest.mark.parametrize("weights_dtype", FLOATS)
@pytest.mark.parametrize("gradient_dtype", FLOATS)
@every_rule
def test_a_step_at_every_length(path, builder, gradient_dtype, weights_dtype):
    for length in LENGTHS:
        control = control_for([(0, length, length % 3)], [1 + length % 5])
        assert_step_matches(builder, buffers(length, gradient_dtype, weights_dtype), control)


@every_rule
@given(
    edges=st.lists(st.integers(0, 300), min_size=2, max_size=12).map(sorted),
    span=st.lists(st.integers(0, 300), min_size=2, max_size=2).map(sorted),
    skip=st.sampled_from([False, False, False, True]),
    data=st.data(),
)
def test_a_step_on_any_chunk_of_any_segments(path, builder, edges, span, skip, data):
    ranges = list(zip(edges[::2], edges[1::2], strict=False))
    rows = [(start, stop, data.draw(st.integers(0, 2))) for start, stop in ranges]
    steps = [data.draw(st.sampled_from([0, 1, 2, 1000])) for _ in rows]
    control = control_for(rows, steps, skip)
    assert_step_matches(
        builder, buffers(300, torch.bfloat16, torch.bfloat16), control, slice(*span), span[0]
    )


@pytest.mark.parametrize("skip", [False, True])
def test_an_op_built_on_a_fused_operator_keeps_the_whole_contract(skip):
    control = control_for([(0, 9, 0), (12, 30, 1), (30, 41, 0), (41, 70, 2)], [2, 7, 0, 1], skip)
    arguments = (buffers(70, torch.bfloat16, torch.float16), control, slice(5, 60), 5)
    expected = stepped(AdamBuilder().load_reference(), *arguments)
    torch.testing.assert_close(stepped(TorchFusedAdam(), *arguments), expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
@every_rule
def test_a_step_spreads_infinities_and_nans_as_the_reference_does(path, builder, dtype, bad):
    given_buffers = buffers(70, dtype, dtype)
    for index, buffer in enumerate(given_buffers[:4]):
        buffer[GUARD + index : -GUARD : 11] = bad
    for group in range(3):
        assert_step_matches(builder, given_buffers, control_for([(0, 70, group)], [3]))


@every_rule
def test_a_step_gives_the_same_bits_on_any_path_and_threads(path, builder, monkeypatch):
    given_buffers, control = buffers(200_003), control_for([(0, 200_003, 0)], [2])
    threaded = builder().load_native()
    monkeypatch.setenv(native.SIMD_VARIABLE, "portable")
    plain = builder().load_native()
    threaded.threads, plain.threads = 3, 1
    results = [stepped(op, given_buffers, control) for op in (threaded, plain)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_conversions_are_exact_for_every_value_and_tie(path, dtype):
    every = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(dtype)
    ties = (every.float()[:-1].double() + every.float()[1:].double()).div(2).float()
    beside = [ties.nextafter(torch.tensor(limit)) for limit in (-math.inf, math.inf)]
    master = torch.cat([every.float(), ties, *beside, torch.tensor([65519.9, 65520, 1e9, 3.4e38])])
    length = len(master)
    gradient = torch.cat([every, every.new_zeros(length - len(every))])
    control = dataclasses.replace(control_for([(0, length, 0)], [1]), scale=torch.ones(1))
    op, group = AdamBuilder().load(), AdamGroup(lr=0, beta1=0, eps=1)

    def run(master, gradient):
        state, weights = torch.zeros(2, length), torch.empty(length, dtype=dtype)
        op(
            Chunk(master=master, gradient=gradient, state=list(state), weights=weights),
            control,
            [group],
        )
        return state[0], weights

    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(run(torch.zeros(length), gradient)[0], gradient.float(), **exactly)
    rounded = run(master.clone(), torch.zeros(length))[1]
    torch.testing.assert_close(rounded, master.to(dtype), **exactly)


def norm_of(op, values):
    totals = torch.tensor([2.0, 5.0])
    op(values, totals)
    return totals


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("oddity", [None, math.inf, -math.inf, math.nan, "largest"])
def test_norm_at_every_length(path, dtype, oddity):
    for length in LENGTHS:
        guarded = torch.full([length + 2 * GUARD], math.nan, dtype=dtype)
        values = guarded[GUARD:-GUARD].normal_(generator=torch.Generator().manual_seed(length))
        if oddity and length:
            values[-1 - length % 2 * (length // 2)] = (
                torch.finfo(dtype).max if oddity == "largest" else oddity
            )
        actual = norm_of(NormBuilder().load(), values)
        expected = norm_of(NormBuilder().load_reference(), values)
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0, equal_nan=True)


def freed(length):
    tensor = torch.zeros(length)
    tensor.untyped_storage().resize_(0)
    return tensor


BAD_TENSORS = {
    "dtype": lambda: torch.zeros(8, dtype=torch.float64),
    "length": lambda: torch.zeros(7),
    "device": lambda: torch.zeros(8, device="meta"),
    "strided": lambda: torch.zeros(16)[::2],
    "expanded": lambda: torch.zeros(1).expand(8),
    "sparse": lambda: torch.zeros(8).to_sparse(),
    "freed": lambda: freed(8),
    "list": lambda: [0.0] * 8,
}


@pytest.mark.parametrize("bad", BAD_TENSORS.values(), ids=BAD_TENSORS)
@pytest.mark.parametrize("name", "master gradient state weights steps scale skip".split())
def test_adam_refuses_a_bad_tensor(name, bad):
    master, gradient, mean, square = torch.zeros(4, 8)
    chunk = Chunk(master=master, gradient=gradient, state=(mean, square))
    control = control_for([(0, 8, 0)], [1])
    if hasattr(control, name):
        control = dataclasses.replace(control, **{name: bad()})
    else:
        chunk = dataclasses.replace(chunk, **{name: (mean, bad()) if name == "state" else bad()})
    with pytest.raises((TypeError, ValueError), match=r"must|no memory"):
        AdamBuilder().load()(chunk, control, GROUPS["adam"])


@pytest.mark.parametrize("kind", BAD_TENSORS)
def test_norm_refuses_a_bad_tensor(kind):
    with pytest.raises((TypeError, ValueError), match="totals"):
        NormBuilder().load()(torch.zeros(8), BAD_TENSORS[kind]())
    if kind != "length":
        with pytest.raises((TypeError, ValueError), match="values"):
            NormBuilder().load()(BAD_TENSORS[kind](), torch.zeros(2))


def test_adam_refuses_a_group_that_is_not_there():
    with pytest.raises(ValueError, match="need 4 groups"):
        stepped(AdamBuilder().load(), buffers(8), control_for([(0, 8, 3)], [1]))


def test_several_python_threads_can_share_the_kernels_threads():
    op, values, results = NormBuilder().load(), torch.ones(1 << 20), []
    op.threads = 3

    def work():
        results.extend(norm_of(op, values).tolist() for _ in range(20))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [[2 + (1 << 20), 5]] * 60


def test_a_kernel_lets_other_python_threads_run():
    op, values, totals = NormBuilder().load(), torch.ones(1 << 22), torch.zeros(2)
    arguments = (values.data_ptr(), native.dtype_codes()[values.dtype], len(values))
    address, go, ran = totals.data_ptr(), threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so the other thread runs only if the kernel gives up the GIL
    try:
        other.start()
        go.set()
        for _ in range(1000):
            if not ran:
                op._module.norm(op._kernels, 1, *arguments, address)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_an_unknown_simd_path_is_refused(monkeypatch):
    monkeypatch.setenv(native.SIMD_VARIABLE, "sse9")
    with pytest.raises(ConfigError, match="portable, avx2, avx512"):
        AdamBuilder().load()
