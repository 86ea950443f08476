"""The native codec gives its reference's bytes, on every SIMD path that this machine has."""

import math

import pytest
import torch

from anyzero.hal.ops import BlockFormat
from anyzero.hal.ops.codec import ELEMENTS
from anyzero.tools.conformance.tensors import Guarded
from anyzero_cpu.builders import CodecBuilder
from tests.cpu.test_kernels import FLOATS, path  # noqa: F401

HOST = torch.device("cpu")


def cases(dtype):
    generator, limits = torch.Generator().manual_seed(0), torch.finfo(dtype)
    for length, block_size in [(1, 32), (33, 32), (1000, 96), (70_001, 128)]:
        # Few digits make ties, and let signs' magnitudes add up to the same in any order.
        yield (torch.randn(length, generator=generator) * 16).round().to(dtype), block_size
    specials = [0, -0.0, math.inf, -math.inf, math.nan, limits.max, limits.tiny / 4]
    blocks = torch.zeros(len(specials), 32, dtype=dtype)
    blocks[:, 5] = torch.tensor(specials, dtype=dtype)
    yield blocks.view(-1), 32


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("name", ELEMENTS)
def test_it_matches_the_reference(name):
    native, reference = CodecBuilder().load_native(), CodecBuilder().load_reference()
    native.threads = 2
    for dtype, seed in [*((dtype, None) for dtype in FLOATS), (torch.float32, 5)]:
        for values, block_size in cases(dtype):
            format = BlockFormat(name, block_size)
            wanted = torch.zeros(format.nbytes(len(values)), dtype=torch.uint8)
            encoded = Guarded("encoded", wanted, HOST, shift=1)
            reference.encode(values, wanted, format, seed=seed, offset=2**32 - 40)
            native.encode(values, encoded.tensor, format, seed=seed, offset=2**32 - 40)
            found, records = (
                each.view(-1, format.block_bytes) for each in (encoded.read(""), wanted)
            )
            assert torch.equal(found[:, :-4], records[:, :-4])
            for settings in ({}, {"factor": -0.3, "add": True}):
                expected, decoded = values.clone(), Guarded("values", values, HOST, shift=1)
                reference.decode(wanted, expected, format, **settings)
                native.decode(encoded.tensor, decoded.tensor, format, **settings)
                torch.testing.assert_close(
                    decoded.read(""), expected, rtol=0, atol=0, equal_nan=True
                )
