"""The codec's reference against the formats' definitions."""

import math

import pytest
import torch

from anyzero.hal.ops import BlockFormat, CodecBuilder
from anyzero.hal.ops.codec import ELEMENTS

CODEC = CodecBuilder().load_reference()
ROUNDED = [name for name in ELEMENTS if name != "sign"]


def encode(values, format, **settings):
    encoded = torch.empty(format.nbytes(len(values)), dtype=torch.uint8)
    CODEC.encode(values, encoded, format, **settings)
    return encoded


def round_trip(values, format, **settings):
    decoded = torch.empty_like(values)
    CODEC.decode(encode(values, format, **settings), decoded, format)
    return decoded


def drawn(length):
    generator = torch.Generator().manual_seed(length)
    return torch.randn(length, generator=generator) * torch.rand(length, generator=generator) ** 4


def levels(name):
    """Every value that a code stands for."""
    bits, largest, exponent_bits = ELEMENTS[name]
    if not exponent_bits:
        return torch.arange(-largest, largest + 1.0)
    steps, bias = 2 ** (bits - 1 - exponent_bits), 2 ** (exponent_bits - 1) - 1
    values = [
        (min(exponent, 1) + step / steps) * 2 ** (max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for step in range(steps)
    ]
    return torch.tensor([sign * each for each in values if each <= largest for sign in (1, -1)])


@pytest.mark.parametrize("length", [1, 31, 64, 1000])
@pytest.mark.parametrize("name", ROUNDED)
def test_each_value_goes_to_the_nearest_level_of_its_block(name, length):
    values = drawn(length)
    found = round_trip(values, BlockFormat(name, 64))
    for block, decoded in zip(values.split(64), found.split(64), strict=True):
        choices = levels(name) * block.abs().max() / ELEMENTS[name].largest
        nearest = choices[(block[:, None] - choices).abs().argmin(1)]
        torch.testing.assert_close(decoded, nearest, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("fp8_e4m3", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2), ("int8", torch.int8)],
)
def test_eight_bit_codes_are_torchs_own_even_at_ties(name, dtype):
    ordered = levels(name).unique()
    values = torch.cat([ordered, (ordered[1:] + ordered[:-1]) / 2])
    record = encode(values, BlockFormat(name, 512))
    wanted = (values if dtype.is_floating_point else values.round()).to(dtype)
    assert torch.equal(record[: len(values)].view(dtype).float(), wanted.float())
    assert record[-4:].view(torch.float32).item() == 1


def test_narrow_codes_lie_end_to_end_from_the_lowest_bit():
    assert encode(torch.tensor([1.0, -7, 3]), BlockFormat("int4", 32))[:2].tolist() == [0x91, 0x03]
    assert encode(torch.tensor([-1.0, 1, -1]), BlockFormat("sign", 32))[0].item() == 0b101
    sixes = encode(torch.tensor([28.0, -0.0625]), BlockFormat("fp6_e3m2", 32))
    assert int.from_bytes(bytes(sixes[:3].tolist()), "little") == 0b100001_011111


def test_signs_keep_the_mean_magnitude_which_zeros_do_not_dilute():
    found = round_trip(torch.tensor([1.0, -3, 0, 2]), BlockFormat("sign"))
    assert found.tolist() == [2, -2, 2, 2]


@pytest.mark.parametrize("name", ELEMENTS)
def test_stochastic_rounding_is_right_on_average(name):
    block, format, copies = drawn(32), BlockFormat(name, 32), 4096
    found = round_trip(block.repeat(copies), format, seed=1).view(copies, -1).double()
    spacing = found.amax(0) - found.amin(0)
    error = (found.mean(0) - block).abs()
    assert (error <= 2.5 * spacing / math.sqrt(copies) + 1e-4 * block.abs().max()).all()
    assert (spacing > 0).sum() >= 24


@pytest.mark.parametrize("name", ELEMENTS)
def test_a_part_is_rounded_as_in_the_whole_and_seeds_differ(name):
    values, format = drawn(300), BlockFormat(name, 32)
    whole = encode(values, format, seed=2**40, offset=2**32 - 100)
    part = encode(values[96:], format, seed=2**40, offset=2**32 - 4)
    assert torch.equal(whole[format.nbytes(96) :], part)
    assert not torch.equal(whole, encode(values, format, seed=0, offset=2**32 - 100))


def test_a_tensor_longer_than_a_chunk_is_rounded_as_its_parts_are():
    values, format, cut = drawn(1_100_000), BlockFormat("int4", 96), 96 * 10_000
    whole = round_trip(values, format, seed=3)
    assert torch.equal(whole[cut:], round_trip(values[cut:], format, seed=3, offset=cut))


@pytest.mark.parametrize("special", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("name", ELEMENTS)
def test_what_is_not_finite_survives_and_spoils_only_its_block(name, special):
    values = drawn(96)
    values[40] = special
    for seed in (None, 1):
        found = round_trip(values, BlockFormat(name, 32), seed=seed)
        torch.testing.assert_close(found[40], values[40], equal_nan=True)
        assert found.isfinite().tolist() == [True] * 32 + [False] * 32 + [True] * 32


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ELEMENTS)
def test_zeros_and_the_extremes_of_a_dtype_stay_finite(name, dtype):
    limits = torch.finfo(dtype)
    values = torch.tensor([0, limits.max, -limits.max, limits.tiny / 4], dtype=dtype)
    values = values.repeat_interleave(32)
    found = round_trip(values, BlockFormat(name, 32))
    torch.testing.assert_close(found, values, rtol=1e-5, atol=limits.tiny)
    assert not found[:32].any()


def test_decoding_can_scale_and_add():
    values, format = drawn(100), BlockFormat("int8", 32)
    total = values.clone()
    CODEC.decode(encode(values, format), total, format, factor=-1, add=True)
    assert torch.equal(total, values - round_trip(values, format))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("int3",), "one of int8"), (("int8", 48), "multiple of 32"), (("int8", 0), "multiple of 32")],
)
def test_a_bad_format_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        BlockFormat(*arguments)


def test_a_buffer_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match="encoded must have 264 elements, not 132"):
        CODEC.encode(torch.zeros(129), torch.zeros(132, dtype=torch.uint8), BlockFormat("int8"))
