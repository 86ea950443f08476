"""The step on narrow state, as an op: each SIMD path, the reference, and what rounding keeps."""

import math
from itertools import product

import pytest
import torch

from anyzero.hal.accelerator import get_host_accelerator
from anyzero.hal.ops import (
    AdamGroup,
    Chunk,
    CodecBuilder,
    NarrowStepBuilder,
    NoiseOffsets,
    SegmentTable,
    SgdGroup,
    StepControl,
)
from anyzero.hal.ops.narrow import SIGNED_STATE, SQUARED_STATE, state_format
from anyzero.hal.ops.narrow_reference import encode_state
from anyzero.tools.conformance.checks.optimizers import OPTIMIZERS
from anyzero_cpu import native

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
STATES = (torch.float32, torch.bfloat16, torch.uint8)


def load(name):
    builder = get_host_accelerator().create_op_builder(name)
    assert builder.incompatibility() is None, builder.incompatibility()
    return builder.load()


def stored(values, name, dtype):
    return encode_state(values, state_format(name)) if dtype == torch.uint8 else values.to(dtype)


def decoded(state, format):
    if state.dtype != torch.uint8:
        return state.float()
    values = torch.empty(len(state) // format.block_bytes * format.block_size)
    CodecBuilder().load_reference().decode(state, values, format)
    return values


def control_of(rows, step=1):
    return StepControl(
        segments=SegmentTable(rows),
        steps=torch.full([len(rows)], step, dtype=torch.int32),
        scale=torch.ones(1),
        skip=torch.zeros(1, dtype=torch.bool),
    )


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


def awkward(length):
    """Blocks of zeros, of subnormals, with outliers, and with values that are not finite."""
    values = torch.randn(length) * 10 ** (torch.rand(length) * 8 - 7)
    values[:32], values[32:64] = 0, values[32:64] * 1e-35
    values[[70, 100, 130, 170, 200]] = torch.tensor([6e4, math.inf, -math.inf, math.nan, -0.0])
    return values


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda each: each.builder.name)
def test_each_simd_path_gives_the_references_bits(optimizer):
    """The reference widens, runs the fp32 kernel and rounds, as it does for a released plugin."""
    step, length = load(optimizer.member), 70_016
    rows = [(0, 237, 0), (256, 257, 1), (288, 288, 0), (288, 305, 2), (320, length - 3, 1)]
    offsets = NoiseOffsets([2**32 - 100, 5, 0, -7, 2**31])
    ops = [NarrowStepBuilder().load_reference()]
    for path in native.load().usable_paths():
        ops.append(load("NarrowStepBuilder"))
        ops[-1]._kernels, ops[-1].threads = path, 2
    for master_dtype, state_dtype in product(FLOATS, STATES):
        torch.manual_seed(0)
        master, gradient = awkward(length).roll(64).to(master_dtype), awkward(length).bfloat16()
        state = [stored(awkward(length).abs().roll(3), n, state_dtype) for n in step.state_names]
        results = []
        for op in ops:
            chunk = Chunk(
                master=master.clone(),
                gradient=gradient,
                state=[each.clone() for each in state],
                weights=torch.zeros(length, dtype=torch.float16),
            )
            op(step, chunk, control_of(rows, step=3), optimizer.groups, offsets, seed=9)
            formats = map(state_format, step.state_names)
            results.append([chunk.master, chunk.weights, *map(decoded, chunk.state, formats)])
        for result in results[1:]:
            assert_same(result, results[0])


@pytest.mark.parametrize(
    ("dtype", "start", "update"),
    [(torch.bfloat16, 1.0, 1e-4), (torch.float16, -1.0, 1e-5), (torch.float16, 0.0, 1e-9)],
)
def test_updates_that_are_too_small_to_store_add_up(dtype, start, update):
    op, step, steps = load("NarrowStepBuilder"), load("SgdBuilder"), 200
    master = torch.full([1 << 14], start, dtype=dtype)
    assert torch.equal(master + update, master)
    chunk = Chunk(master=master, gradient=-torch.ones_like(master), state=[])
    control = control_of([(0, len(master), 0)])
    for seed in range(steps):
        op(step, chunk, control, [SgdGroup(lr=update)], NoiseOffsets([0]), seed)
    moved = master.double() - start
    assert moved.mean().item() == pytest.approx(steps * update, rel=0.02)
    # Were the steps' noise alike, a few weights would have gone far, and the rest nowhere.
    assert moved.std() < 0.8 * moved.mean()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_weight_that_does_not_change_is_never_rounded_away(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    chunk = Chunk(master=every.clone(), gradient=torch.zeros_like(every), state=[])
    control = control_of([(0, len(every), 0)])
    op, step = load("NarrowStepBuilder"), load("SgdBuilder")
    for seed in range(20):
        op(step, chunk, control, [SgdGroup(lr=1.0)], NoiseOffsets([0]), seed)
    assert_same(chunk.master, every)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("gradient", [0.0, 2.0])
def test_the_second_moment_follows_with_beta2_of_0_999(dtype, gradient):
    op, step, length, steps = load("NarrowStepBuilder"), load("AdamBuilder"), 1 << 13, 1000
    state = [stored(torch.ones(length), name, dtype) for name in step.state_names]
    chunk = Chunk(master=torch.ones(length), gradient=torch.full([length], gradient), state=state)
    control, offsets = control_of([(0, length, 0)]), NoiseOffsets([0])
    for seed in range(steps):
        op(step, chunk, control, [AdamGroup(lr=0.0)], offsets, seed)
    square = decoded(state[1], SQUARED_STATE)
    exact = gradient**2 + (1 - gradient**2) * 0.999**steps
    assert square.mean().item() == pytest.approx(exact, rel=0.02)
    assert square.std() < (0.5 if dtype == torch.uint8 else 0.1) * exact
    assert decoded(state[0], SIGNED_STATE).mean().item() == pytest.approx(gradient, abs=0.01)


def test_an_outlier_does_not_blow_up_its_neighbours_updates():
    op, step = load("NarrowStepBuilder"), load("AdamBuilder")
    torch.manual_seed(0)
    gradient = 10 ** (torch.rand(256, 32) * 12 - 12)
    gradient[:, 7] = 100
    state = [stored(torch.zeros(8192), name, torch.uint8) for name in step.state_names]
    chunk = Chunk(master=torch.zeros(8192), gradient=gradient.view(-1), state=state)
    for count in range(1, 30):
        before, control = chunk.master.clone(), control_of([(0, 8192, 0)], count)
        op(step, chunk, control, [AdamGroup(lr=1.0, eps=1e-20)], NoiseOffsets([0]), count)
        assert (chunk.master - before).abs().max() < 5
        if count == 3:
            gradient.zero_()


@pytest.mark.parametrize("format", [SIGNED_STATE, SQUARED_STATE], ids=lambda f: f.element)
def test_8_bit_values_survive_bf16_and_another_encoding(format):
    torch.manual_seed(0)
    given = awkward(4096).abs() if format == SQUARED_STATE else awkward(4096)
    values = decoded(encode_state(given, format), format)
    assert_same(values.bfloat16().float(), values)
    assert_same(decoded(encode_state(values, format), format), values)
    is_finite = given.view(-1, 32).isfinite().all(1)
    assert values.view(-1, 32)[~is_finite].isnan().all()
    given, values = given.view(-1, 32)[is_finite], values.view(-1, 32)[is_finite]
    floor = (given.abs().amax(1, keepdim=True) * 2**-16).clamp(min=2**-119)
    assert ((values - given).abs() <= given.abs() / 8 + floor).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"offset": 16}, ValueError, "multiples of 32"),
        ({"state": [torch.zeros(64, dtype=torch.uint8)] * 2}, ValueError, "72 elements"),
        ({"state": [torch.zeros(64).half()] * 2}, TypeError, "state must be"),
        ({"state": [torch.zeros(64), torch.zeros(64).bfloat16()]}, TypeError, "state must be"),
        ({"master": torch.zeros(64).double()}, TypeError, "master must be"),
    ],
)
def test_bad_arguments_never_reach_a_kernel(change, error, message):
    fields = {"master": torch.zeros(64), "gradient": torch.zeros(64)}
    fields["state"] = list(torch.zeros(2, 72, dtype=torch.uint8))
    arguments = control_of([(0, 64, 0)]), [AdamGroup(lr=0.1)], NoiseOffsets([0]), 0
    with pytest.raises(error, match=message):
        load("NarrowStepBuilder")(load("AdamBuilder"), Chunk(**fields | change), *arguments)
