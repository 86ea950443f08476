"""What the GPU kernels' tiling could get wrong and conformance is too small to show.

Each takes an accelerator, so it runs on the host's build, on SYCL and on a GPU.
"""

import math
import random
from itertools import cycle

import torch

from anyzero.hal.ops.codec import ELEMENTS, BlockFormat
from anyzero.hal.ops.codec_reference import ReferenceCodec
from anyzero.hal.ops.narrow import state_format
from anyzero.hal.ops.narrow_reference import ReferenceNarrowStep, encode_state
from anyzero.ops import AdamGroup, Chunk, NoiseOffsets, SegmentTable, StepControl
from anyzero.tools.conformance.checks.optimizers import OPTIMIZERS


def native(accelerator, name):
    builder = accelerator.create_op_builder(name)
    assert builder.incompatibility() is None, builder.incompatibility()
    return builder.load()


def many_groups_and_segments(accelerator):
    """More groups than one launch holds, in segments that share tiles, span them and are empty."""
    for optimizer in OPTIMIZERS:
        _many_groups_and_segments(accelerator, optimizer)


def _many_groups_and_segments(accelerator, optimizer):
    choose, rows, end = random.Random(0), [], 0
    for _ in range(300):
        start = end + choose.choice([0, 0, 1, 6])
        end = start + choose.choice([0, 1, 2, 3, 5, 64, 700, 700, 4096, 9001])
        rows.append((start, end, choose.randrange(50)))
    steps = [choose.choice([0, 1, 2, 30, 10**6, 2**31 - 1]) for _ in rows]
    groups = [
        optimizer.groups[i % 3]._replace(lr=0.01 + i / 500, weight_decay=i / 90) for i in range(50)
    ]
    # Shards of billions of elements put a chunk's offset beyond 32 bits.
    for base, offset, shifts in ((0, 0, (0,) * 5), (2**33, 4099, (1, 1, 0, 2, 3))):
        table = [(start + base, stop + base, group) for start, stop, group in rows]
        torch.manual_seed(0)
        length = end - 2 * offset
        inputs = [
            draw(length + 3)
            for draw in (torch.randn, optimizer.gradient, torch.randn, *optimizer.state)
        ]
        inputs[1], inputs[2] = inputs[1].bfloat16(), inputs[2].half()
        results = []
        for op, device in (
            (optimizer.reference(), "cpu"),
            (native(accelerator, optimizer.member), accelerator.current_device_name()),
        ):
            whole = [tensor.to(device, copy=True) for tensor in inputs]
            master, gradient, weights, *state = (
                tensor[shift : shift + length] for tensor, shift in zip(whole, shifts, strict=False)
            )
            chunk = Chunk(
                master=master, gradient=gradient, state=state, weights=weights, offset=base + offset
            )
            control = StepControl(
                segments=SegmentTable(table, device),
                steps=torch.tensor(steps, dtype=torch.int32).to(device),
                scale=torch.tensor([0.37]).to(device),
                skip=torch.tensor([False]).to(device),
            )
            op(chunk, control, groups)
            results.append([tensor.cpu() for tensor in whole])
        torch.testing.assert_close(results[1], results[0])
        assert not torch.equal(results[1][0], inputs[0])


def a_long_norm(accelerator):
    """Long enough that the blocks are capped, and each thread takes several packs."""
    op, device = native(accelerator, "NormBuilder"), accelerator.current_device_name()

    def totals_of(values):
        totals = torch.zeros(2, device=device)
        op(values, totals)
        return totals.tolist()

    torch.manual_seed(0)
    values = torch.randn(9_000_011).bfloat16()
    placed = values.to(device, copy=True)[3:]
    squares, non_finite = totals_of(placed)
    assert math.isclose(squares, values[3:].double().square().sum(), rel_tol=1e-6)
    assert non_finite == 0
    assert totals_of(placed) == [squares, 0]
    assert totals_of(placed.fill_(1)) == [len(placed), 0]  # exact, so each is counted once
    placed[8_765_432:8_765_433].fill_(math.inf)
    assert totals_of(placed) == [math.inf, 1]


def every_rounding_of_the_weights(accelerator):
    """With no learning, the weights are the master rounded: ties, subnormals and overflow too."""
    upper_halves = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    values = torch.cat([upper_halves + low for low in (0, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001)])
    values, device = values.view(torch.float32), accelerator.current_device_name()
    for dtype in (torch.bfloat16, torch.float16):
        master = values.to(device, copy=True)
        gradient, *state = (torch.zeros_like(master) for _ in range(3))
        weights = torch.zeros_like(master, dtype=dtype)
        control = StepControl(
            segments=SegmentTable([(0, len(values), 0)], device),
            steps=torch.ones(1, dtype=torch.int32, device=device),
            scale=torch.ones(1, device=device),
            skip=torch.zeros(1, dtype=torch.bool, device=device),
        )
        chunk = Chunk(master=master, gradient=gradient, state=state, weights=weights)
        native(accelerator, "AdamBuilder")(chunk, control, [AdamGroup(lr=0.0)])
        torch.testing.assert_close(weights.cpu(), values.to(dtype), rtol=0, atol=0, equal_nan=True)


def blocks_of_every_size(accelerator):
    """Smaller than a warp, no power of two, and larger than all the threads of a launch's block."""
    op, device = native(accelerator, "CodecBuilder"), accelerator.current_device_name()
    torch.manual_seed(0)
    for element, size in zip(ELEMENTS, cycle((32, 160, 2080, 65_536))):
        values, format = torch.randn(2 * size + 2053).bfloat16(), BlockFormat(element, size)
        results = []
        for codec, place in ((ReferenceCodec(), "cpu"), (op, device)):
            encoded = torch.empty(format.nbytes(len(values)), dtype=torch.uint8, device=place)
            decoded = torch.empty(len(values), device=place)
            codec.encode(values.to(place), encoded, format)
            codec.decode(encoded, decoded, format)
            results.append(decoded.cpu())
        assert torch.isclose(*results, rtol=1e-4, atol=0).float().mean() > 0.995


def narrow_state_in_many_tiles(accelerator):
    """More groups than one launch holds, far into a shard, with fp16 masters of every size."""
    adam, choose, rows, end = OPTIMIZERS[0], random.Random(0), [], 0
    for _ in range(40):
        length = choose.choice([0, 1, 31, 33, 700, 9001])
        rows.append((2**33 + end, 2**33 + end + length, choose.randrange(20)))
        end += length + -length % 32
    groups = [adam.groups[i % 3]._replace(lr=1e-7 * i) for i in range(20)]
    torch.manual_seed(0)
    values = (torch.randn(end) * 10 ** (torch.rand(end) * 12 - 8)).half()
    step, on_device = adam.reference(), accelerator.current_device_name()
    state = {name: draw(end) for name, draw in zip(step.state_names, adam.state, strict=True)}
    for narrow in (lambda x, _: x.bfloat16(), lambda x, name: encode_state(x, state_format(name))):
        results = []
        for op, device in (
            (ReferenceNarrowStep(), "cpu"),
            (native(accelerator, "NarrowStepBuilder"), on_device),
        ):
            chunk = Chunk(
                master=values.to(device, copy=True),
                gradient=values.roll(1).to(device),
                state=[narrow(each, name).to(device) for name, each in state.items()],
                offset=2**33,
            )
            control = StepControl(
                segments=SegmentTable(rows, device),
                steps=torch.full([len(rows)], 3, dtype=torch.int32).to(device),
                scale=torch.tensor([0.37]).to(device),
                skip=torch.tensor([False]).to(device),
            )
            op(step, chunk, control, groups, NoiseOffsets(range(len(rows)), device), seed=1)
            results.append([tensor.cpu() for tensor in (chunk.master, *chunk.state)])
        for found, wanted in zip(*results, strict=True):
            assert (found == wanted).float().mean() > 0.998
        assert not torch.equal(results[1][0], values)


CHECKS = [
    many_groups_and_segments,
    a_long_norm,
    every_rounding_of_the_weights,
    blocks_of_every_size,
    narrow_state_in_many_tiles,
]
