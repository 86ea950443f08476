"""`deepspeed.linear` and `ops.fp_quantizer`, and the weight that keeps its own records."""

import copy
import inspect
import io
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import anyzero
from anyzero.errors import AnyzeroError, AnyzeroWarning, ConfigError
from anyzero.hal.ops import BlockFormat
from anyzero.linear import Init, LoRAConfig, OptimizedLinear, QuantizationConfig, init_lora
from anyzero.linear.optimized_linear import LoRAOptimizedLinear
from anyzero.linear.quantization import QuantizedLinear, QuantizedParameter
from anyzero.ops.fp_quantizer import FP_Quantize, matmul_fp8
from tests.bits.frozen_weights import assert_same, config_for, engine_for, rounded, sgd, weights_of
from tests.support.live_bytes import LiveBytes
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

FP8, FP6 = BlockFormat("fp8_e4m3", 512), BlockFormat("fp6_e3m2", 64)
SIX_BITS = QuantizationConfig(q_bits=6, mantissa_bits=2, group_size=64)
WIDTH = 95


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("bits", "mantissa", "element"),
    [
        (8, 3, "fp8_e4m3"),
        (8, 2, "fp8_e5m2"),
        (6, 3, "fp6_e3m2"),
        (4, 1, "fp4_e2m1"),
        (12, 7, "fp12_e4m7"),
    ],
)
def test_the_quantiser_rounds_to_small_floats(bits, mantissa, element):
    quantiser, values = (
        FP_Quantize(QuantizationConfig(group_size=32)),
        torch.randn(5, 4, 16).bfloat16(),
    )
    width = {"q_bits": bits, "q_mantisa_bits": mantissa}
    rows, expected = quantiser.quantize(values, **width), rounded(values, BlockFormat(element, 32))
    assert rows.shape == (10, 4 * bits + 4)
    assert torch.equal(quantiser.dequantize(rows, **width), expected)
    chosen = torch.tensor([3, 0, 3])
    assert torch.equal(quantiser.selective_dequantize(rows, chosen, **width), expected[chosen])


def test_codes_and_scales_can_come_apart():
    quantiser, weight = FP_Quantize(QuantizationConfig(group_size=32)), torch.randn(8, 64)
    codes, scale = quantiser.quantize(weight, return_meta_tensor=True)
    scales = quantiser.get_scales()
    torch.testing.assert_close(scales, weight.view(-1, 32).abs().amax(1, keepdim=True) / 448)
    by_torch = (codes.view(torch.float8_e4m3fn).float().view(-1, 32) * scales).view_as(weight)
    assert torch.equal(quantiser.dequantize(codes, scale=scale), by_torch)
    inputs = torch.randn(3, 8)
    assert torch.equal(matmul_fp8(inputs, codes, scales, 32, quantiser), inputs @ by_torch)
    with pytest.raises(ValueError, match="Pass the q_bits that quantize had, and any scale"):
        quantiser.dequantize(codes)


def test_stochastic_rounding_is_right_on_average():
    quantiser, values = FP_Quantize(QuantizationConfig(group_size=32)), torch.rand(32)
    rows = quantiser.quantize(values.repeat(4000), q_bits=4, stochastic_mode=True)
    mean = quantiser.dequantize(rows, q_bits=4).view(-1, 32).mean(0)
    torch.testing.assert_close(mean, values, atol=0.015, rtol=0)


def test_the_quantisers_builder_has_its_name():
    from anyzero.ops.op_builder import FPQuantizerBuilder

    assert FPQuantizerBuilder().load().encode


def test_each_pair_of_configs_gives_its_layer():
    lora, quantisation = LoRAConfig(lora_r=2), QuantizationConfig()
    assert type(OptimizedLinear(4, 3)) is nn.Linear
    assert type(OptimizedLinear(4, 3, quantization_config=quantisation)) is QuantizedLinear
    layer = OptimizedLinear(4, 3, lora_config=lora, quantization_config=quantisation)
    assert isinstance(layer, LoRAOptimizedLinear)
    assert isinstance(layer.weight, QuantizedParameter)
    trained = [name for name, p in layer.named_parameters() if p.requires_grad]
    assert trained == ["lora_weight_1.weight", "lora_weight_2.weight"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: QuantizedParameter(torch.ones(3), requires_grad=True), "cannot be trained"),
        (lambda: QuantizedParameter(torch.ones(3)).requires_grad_(), "cannot be trained"),
        (lambda: QuantizedParameter(torch.ones(3), quantizer=object()), "of your own"),
        (lambda: Init(quant_config=QuantizationConfig(q_bits=5)), "4, 6, 8 or 12"),
        (lambda: Init(quant_config=QuantizationConfig(mantissa_bits=6)), "6 bits of mantissa"),
        (lambda: Init(quant_config=QuantizationConfig(group_size=8)), "multiple of 32"),
        (lambda: Init(quant_config=QuantizationConfig(q_dtype=torch.int8)), "q_dtype"),
        (lambda: Init(LoRAConfig(offload_ratio=2)), "offload_ratio"),
        (lambda: OptimizedLinear(2, 2, lora_config={}), "A LoRAConfig is needed"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises((AnyzeroError, ValueError), match=message):
        make()


def test_a_quantised_layer_computes_as_a_rounded_one():
    plain, layer = nn.Linear(WIDTH, 7), QuantizedLinear(WIDTH, 7, True, SIX_BITS, torch.float32)
    layer.load_state_dict(plain.state_dict())
    plain.weight.data = rounded(plain.weight, FP6)
    inputs, results = torch.randn(2, 3, WIDTH, requires_grad=True), []
    for each in plain, layer:
        results.append(torch.autograd.grad(each(inputs).square().sum(), [inputs, each.bias]))
    torch.testing.assert_close(*results)
    assert_same(layer.state_dict(), plain.state_dict())


def test_a_quantised_weight_is_copied_cast_and_written_to():
    layer = QuantizedLinear(WIDTH, 7, quantization_config=SIX_BITS)
    before, file = layer.weight.dequantized(), io.BytesIO()
    torch.save(layer, file)
    copies = copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    layer.weight.data.copy_(new := torch.randn(7, WIDTH).bfloat16())
    assert torch.equal(layer.weight, rounded(new, FP6))
    assert type(layer.weight[[1, 0]].zero_() + layer.weight[:2]) is torch.Tensor
    for other in copies:
        assert torch.equal(other.weight, before)
        assert other.weight.untyped_storage().nbytes() == 2
    assert layer.float().weight.dtype == torch.float32
    torch.testing.assert_close(layer.weight.detach(), rounded(new, FP6).float(), atol=0, rtol=0.01)
    layer.load_state_dict({"weight": new}, assign=True)
    assert torch.equal(layer.weight, rounded(new, FP6))


def layer_and_plain():
    layer = QuantizedLinear(WIDTH, 7, False, SIX_BITS, torch.float32)
    plain = nn.Linear(WIDTH, 7, bias=False).requires_grad_(False)
    plain.load_state_dict(layer.state_dict())
    return layer, plain


WRITES = {
    "detach": lambda layer: layer.weight.detach().mul_(3),
    "data": lambda layer: layer.weight.data.mul_(3),
    "state dict": lambda layer: layer.state_dict()["weight"].mul_(3),
    "row": lambda layer: layer.weight[1].zero_(),
    "item": lambda layer: layer.weight.data.__setitem__((2, 3), 1.0),
    "view of a view": lambda layer: layer.weight.detach().t()[:2].data.mul_(3),
    "each row": lambda layer: [row.fill_(1) for row in layer.weight],
    "needless cast": lambda layer: layer.weight.float().contiguous().mul_(3),
    "out": lambda layer: torch.mul(layer.weight, 3, out=layer.weight.detach()),
    "foreach": lambda layer: torch._foreach_mul_([layer.weight], 3),
    "init": lambda layer: nn.init.constant_(layer.weight, 2),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_through_any_view_reaches_the_weight(write, mode):
    layer, plain = layer_and_plain()
    before = plain.weight.clone()
    with mode():
        WRITES[write](layer)
        WRITES[write](plain)
    assert not torch.equal(plain.weight, before)
    torch.testing.assert_close(layer.weight.dequantized(), rounded(plain.weight, FP6))


def test_a_view_keeps_the_values_that_the_weight_had():
    layer, plain = layer_and_plain()
    kept = layer.weight.data
    layer.weight.data = torch.ones(7, WIDTH)
    with pytest.raises(AnyzeroError, match="would be lost"):
        kept.zero_()
    layer.weight.data = kept
    torch.testing.assert_close(layer.weight.dequantized(), plain.weight.data)
    plain.weight.data = layer.weight.data
    assert torch.equal(plain.weight, layer.weight)


def test_a_write_that_cannot_take_effect_is_told():
    weight = layer_and_plain()[0].weight
    with pytest.raises(ValueError, match="read-only"):
        weight.detach().numpy()[0] = 0
    with pytest.raises(AnyzeroError, match="t_ cannot change"):
        weight.t_()
    with pytest.warns(AnyzeroWarning, match="Much of a change"):
        weight.data += 1e-4 * torch.randn(7, WIDTH)


def test_a_state_dict_is_saved_copied_and_assigned_as_any_other():
    (layer, plain), file = layer_and_plain(), io.BytesIO()
    before = plain.weight.clone()
    torch.save(layer.state_dict(), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for state in loaded, copy.deepcopy(layer.state_dict()):
        assert type(state["weight"]) is torch.Tensor
        assert torch.equal(state["weight"], before)
    plain.requires_grad_().load_state_dict(layer.state_dict(), assign=True)
    assert type(plain.weight) is nn.Parameter
    plain(torch.ones(WIDTH)).sum().backward()
    sgd(plain).step()
    torch.testing.assert_close(plain.weight.data, before - 0.1)
    assert torch.equal(layer.weight, before)


def test_backward_keeps_no_decoded_weight():
    model = stack(LoRAConfig(lora_r=1), QuantizationConfig(), width=512, depth=8)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()) or t, lambda t: t
    ):
        model(torch.randn(1, 512))
    assert max(saved) == 512
    with LiveBytes() as live:
        model(torch.randn(1, 512)).sum().backward()
    assert live.peak < 2 * model[0].weight.nbytes


def stack(lora, quantisation, width=WIDTH, depth=4):
    torch.manual_seed(0)
    make = partial(OptimizedLinear, width, width, False, lora, quantisation, dtype=torch.float32)
    return nn.Sequential(*(make() for _ in range(depth)))


def inputs_for(step, rank):
    return torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(10 * step + rank))


def trained_plainly(model):
    """With no layer of ours: the base is decoded once, and the adapters are plain tensors."""
    weights = {
        n: p.detach().clone().requires_grad_(p.requires_grad) for n, p in model.named_parameters()
    }
    optimizer, ranks = (
        torch.optim.SGD(weights.values(), lr=0.1, momentum=0.5),
        dist.get_world_size(),
    )
    for step in range(2):
        for rank in range(ranks):
            x = inputs_for(step, rank)
            for i in range(len(model)):
                base, a, b = (
                    weights[f"{i}.{n}weight"] for n in ("", "lora_weight_1.", "lora_weight_2.")
                )
                x = F.linear(x, base) + 16 / 4 * F.linear(F.linear(x, a), b)
            (x.square().mean() / ranks).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: weight.detach() for name, weight in weights.items()}


def trains_under_an_engine(folder, stage, quantisation, **lora):
    """Returns the bytes of each base weight on the device, and in host memory."""
    model = stack(LoRAConfig(lora_r=4, **lora), quantisation)
    expected, engine = trained_plainly(model), engine_for(model, config_for(stage, None))
    for step in range(2):
        if step:
            engine.save_checkpoint(folder)
            engine.load_checkpoint(folder)
        engine.backward(engine(inputs_for(step, dist.get_rank()).to(engine.device)).square().mean())
        engine.step()
    torch.testing.assert_close(weights_of(model), expected)
    footprint, adapters = engine.footprint(), 4 * 4 * 2 * 4 * WIDTH // (2 if stage == 3 else 1)
    sizes = footprint.weights - footprint.host - adapters, footprint.host
    return [size / (4 * WIDTH**2) for size in sizes]


@pytest.mark.parametrize("setup", ["shm", "sim"])
def test_an_engine_shards_and_offloads_the_base(subtests, tmp_path, setup):
    sharded, fp8 = {"base_weight_sharding": 2}, QuantizationConfig(group_size=128)
    cases = {
        "whole": (1, fp8, {}, (1.03, 0)),
        "stage 3": (3, fp8, {}, (0.52, 0)),
        "sharded at stage 0": (0, fp8, sharded, (0.52, 0)),
        "sharded, with no quantisation": (2, None, sharded, (2, 0)),
    }
    if setup == "sim":
        cases["offloaded"] = 2, fp8, sharded | {"offload": True}, (0, 0.52)
        cases["half offloaded"] = 1, None, sharded | {"offload_ratio": 0.5}, (1, 1)

    def check(name, results):
        assert results[0] == pytest.approx(cases[name][-1], rel=0.1, abs=0.03)

    scenarios = {
        name: partial(trains_under_an_engine, tmp_path, stage, quantisation, **lora)
        for name, (stage, quantisation, lora, _) in cases.items()
    }
    run_scenarios(subtests, partial(run_on, setup, 2), scenarios, check)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.other = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3)

    def forward(self, x):
        return self.other(self.q_proj(x))


def test_init_changes_only_the_targets():
    base = Attention()
    with Init(LoRAConfig(lora_r=2), QuantizationConfig()):
        model = Attention()
    model.load_state_dict(base.state_dict())
    with pytest.raises(ConfigError, match="Call init_lora"):
        model(inputs_for(0, 0))
    init_lora(model)
    base.q_proj.weight.data = rounded(base.q_proj.weight, FP8)
    assert torch.equal(model(inputs_for(0, 0)), base(inputs_for(0, 0)))
    assert len([p for p in model.parameters() if p.requires_grad]) == 2
    with pytest.raises(ConfigError, match="target_mods"), Init(LoRAConfig(target_mods=["none"])):
        _model = Attention()


def builds_in_shards():
    torch.manual_seed(0)
    base = Attention()
    torch.manual_seed(0)
    with Init(LoRAConfig(lora_r=2, base_weight_sharding=2), QuantizationConfig()):
        model = Attention()
    init_lora(model)
    assert model.q_proj.weight.numel() == 0
    engine = anyzero.initialize(model=model, optimizer=sgd(model), config=config_for(2, None))[0]
    base.q_proj.weight.data = rounded(base.q_proj.weight, FP8)
    torch.testing.assert_close(engine(inputs_for(0, 0)), base(inputs_for(0, 0)))
    with pytest.raises(ConfigError, match="number of ranks, which is 2"):
        Init(LoRAConfig(base_weight_sharding=3))


def a_broadcast_reaches_the_weight():
    weight = QuantizedParameter(torch.full((3, WIDTH), 448.0 * dist.get_rank()))
    dist.broadcast(weight.data, 1, async_op=True).wait()
    assert torch.equal(weight, torch.full((3, WIDTH), 448.0))


def test_on_two_ranks_with_no_engine_yet(subtests):
    scenarios = [builds_in_shards]
    if "handle_torch_function" in inspect.getsource(dist.broadcast):  # an old torch has none
        scenarios.append(a_broadcast_reaches_the_weight)
    run_scenarios(subtests, partial(run_on, "gloo", 2), scenarios)
