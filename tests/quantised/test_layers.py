"""bitsandbytes' layers give under an engine what they give in one process, and are sharded."""

import copy
import gc
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyzero
from anyzero.errors import AnyzeroError, AnyzeroWarning, CheckpointError, ConfigError
from anyzero.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from anyzero.zero import GatheredParameters
from anyzero.zero.params.placeholder import is_placeholder
from tests.support.scenarios import for_each, run_scenarios
from tests.support.scripts import PLAIN, start, weights
from tests.support.setups import STAGES, run_on

WIDTH = 64
KINDS = {
    "nf4": {"quant_type": "nf4", "compress_statistics": False},
    "fp4, twice quantised": {"quant_type": "fp4", "compress_statistics": True},
    "in a float's bytes": {"quant_type": "nf4", "quant_storage": torch.bfloat16},
    "computing in bf16": {"quant_type": "nf4", "compute_dtype": torch.bfloat16},
    "8 bits": None,
}


class Block(nn.Module):
    def __init__(self, kind, width, recomputes):
        import bitsandbytes as bnb

        super().__init__()
        self.recomputes = recomputes
        if (options := KINDS[kind]) is None:
            self.base = bnb.nn.Linear8bitLt(width, width, has_fp16_weights=False)
        else:
            self.base = bnb.nn.Linear4bit(width, width, **options)
        self.base.bias.requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(width, 2), nn.Linear(2, width))

    def forward(self, x):
        if self.recomputes:
            return checkpoint(self.run, x, use_reentrant=False)
        return self.run(x)

    def run(self, x):
        return x + (self.base(x) + self.adapter(x)).tanh()


def unquantised(kind, seed=0, width=WIDTH, depth=3, recomputes=False):
    torch.manual_seed(seed)
    return nn.Sequential(*(Block(kind, width, recomputes) for _ in range(depth)))


def quantised(*args, **options):
    return unquantised(*args, **options).to("cpu")


def inputs(step, rank, width=WIDTH):
    return torch.randn(4, width, generator=torch.Generator().manual_seed(10 * step + rank))


def engine_of(model, stage, **config):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return start(model, stage, torch.optim.SGD(trained, 0.1), **config)


def train(model, stage, steps=range(2)):
    """The adapters. One process takes each rank's rows in turn, so that they round alike."""
    engine = engine_of(model, stage)
    ranks = range(dist.get_world_size()) if stage is PLAIN else [dist.get_rank()]
    device = getattr(engine, "device", "cpu")
    for step in steps:
        for rank in ranks:
            engine.backward(engine(inputs(step, rank).to(device)).square().mean())
        if stage is PLAIN:
            for parameter in engine.optimizer.param_groups[0]["params"]:
                parameter.grad /= len(ranks)
        engine.step()
    return engine, weights(*(block.adapter for block in model))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6, check_device=False)


def whole_state(model):
    with GatheredParameters(model.parameters()):
        return {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}


def assert_same_bytes(found, expected):
    def described(state):
        return {n: (v.dtype, v.reshape(-1).view(torch.uint8).tolist()) for n, v in state.items()}

    assert described(found) == described(expected)


def every_stage_starts_from_rank_zeros_base(kind, stages=STAGES):
    torch._dynamo.config.disable = True  # bitsandbytes would try to compile for the simulator
    _, expected = train(quantised(kind), PLAIN)
    for stage in stages:
        model = quantised(kind, seed=dist.get_rank(), recomputes=stage % 2)
        assert_same(train(model, stage)[1], expected)
        if stage == 3:
            assert not any(p.numel() for block in model for p in block.parameters())
            assert sum(buffer.numel() for buffer in model[0].buffers()) < 300  # only tables


def init_shards_it_whenever_it_is_quantised(kind):
    _, expected = train(quantised(kind), PLAIN)
    for build in (quantised, unquantised):
        with anyzero.zero.Init():
            model = build(kind, seed=dist.get_rank())
        model.to("cpu")
        assert not any(parameter.numel() for parameter in model.parameters())
        assert_same(train(model, 3)[1], expected)


def no_precision_casts_the_codes_or_the_scales():
    for stage in (1, 3):
        model = quantised("in a float's bytes")
        expected = {n: v for n, v in whole_state(model).items() if "base.weight" in n}
        engine = engine_of(
            model, stage, fp16={"enabled": True}, data_types={"buffer_dtype": "fp16"}
        )
        engine.backward(engine(inputs(0, 0).half()).float().mean())
        engine.step()
        state = whole_state(model)
        assert_same_bytes({name: state[name] for name in expected}, expected)


def evaluating_does_not_repack_the_weights():
    _, expected = train(quantised("nf4"), PLAIN)
    model = quantised("nf4")
    for block in model:
        block.base.support_avx512bf16_for_cpu = True  # as on a CPU that has those instructions
    repacked = copy.deepcopy(model)
    engine = engine_of(model, 3)
    assert_same(engine.eval()(inputs(0, 0)), quantised("nf4")(inputs(0, 0)))
    assert_same(train(model.train(), 3)[1], expected)

    from bitsandbytes.functional import _convert_weight_packed_for_cpu

    weight = repacked[1].base.weight
    weight.data, _ = _convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    with pytest.raises(ConfigError, match=r"repacked 1\.base\.weight .* after initialize"):
        engine_of(repacked, 2)


def gathering_a_weight_gathers_its_scales():
    from bitsandbytes.functional import dequantize_4bit

    def values(layer):
        return dequantize_4bit(layer.weight.data, layer.weight.quant_state)

    model = quantised("fp4, twice quantised")
    layer, expected = model[0].base, values(model[0].base)
    engine = engine_of(model, 3)
    with pytest.raises(AnyzeroError, match="GatheredParameters"):
        values(layer)  # whose kernel would read beyond the empty tensors
    with GatheredParameters(layer.weight):
        assert_same(values(layer), expected)
    with GatheredParameters(engine.parameters()):
        twin = copy.deepcopy(layer)
    assert_same(values(twin), expected)
    assert twin.weight.quant_state.absmax is twin.weight_absmax
    assert_same_bytes(pickle.loads(pickle.dumps(model.state_dict())), whole_state(model))


def a_modifier_spreads_the_scales_with_the_codes():
    kind = "fp4, twice quantised"
    source = quantised(kind, seed=1)
    for stage in (2, 3):
        engine = engine_of(model := quantised(kind), stage)
        with GatheredParameters(model.parameters(), modifier_rank=1):
            if dist.get_rank() == 1:
                model.load_state_dict(source.state_dict())
        assert_same(engine(inputs(0, 0)), source(inputs(0, 0)))


def a_server_is_sent_no_scales():
    """As TRL sends every parameter to vLLM, which raises at a name that it lacks."""
    from bitsandbytes.functional import dequantize_4bit

    def sent(model):
        with GatheredParameters(list(model.parameters())):
            return {
                name: dequantize_4bit(p.data, p.quant_state) if "base.weight" in name else p.data
                for name, p in model.named_parameters()
            }

    engine = engine_of(model := quantised("nf4"), 3)
    assert model[0].base.weight_absmax.numel() == 0
    assert_same(sent(engine.module), sent(quantised("nf4")))


def backward_keeps_no_unit_whole():
    engine = engine_of(quantised("nf4", width=256, depth=16), 3)
    engine.backward(engine(inputs(0, 0, 256)).mean())
    engine.step()
    loss = engine(inputs(1, 0, 256)).mean()
    gc.collect()
    before = bytes_of_codes()
    engine.backward(loss)
    assert bytes_of_codes() - before < 4 * 256 * 128


def bytes_of_codes():
    codes = (t for t in gc.get_objects() if type(t) is torch.Tensor and t.dtype == torch.uint8)
    return sum(
        {s.data_ptr(): s.nbytes() for s in map(torch.Tensor.untyped_storage, codes)}.values()
    )


def a_checkpoint_has_the_scales(kind, folder):
    """Between stages, since the scales are parameters only at stage 3."""
    for saving, loading in ((3, 3), (3, 1), (1, 3), (2, 0)):
        engine, _ = train(model := quantised(kind), saving)
        saved, place = whole_state(model), folder / f"{kind}-{saving}-{loading}"
        engine.save_checkpoint(place, "whole")
        engine.save_checkpoint(place, "adapters", exclude_frozen_parameters=True)
        engine = engine_of(other := quantised(kind, seed=1), loading)
        own = whole_state(other)

        engine.load_checkpoint(place, "adapters")
        expected = {name: (own if ".base." in name else saved)[name] for name in saved}
        assert_same_bytes(whole_state(other), expected)
        engine.load_checkpoint(place, "whole")
        assert_same_bytes(whole_state(other), saved)
        assert_same(other(inputs(0, 0)), model(inputs(0, 0)))
        assert_same_bytes(get_fp32_state_dict_from_zero_checkpoint(place, "whole"), saved)

        engine.load_module_state_dict({"module": own})
        assert_same_bytes(whole_state(other), own)


def another_quantisation_is_refused(folder):
    KINDS["fp4"] = KINDS["nf4"] | {"quant_type": "fp4"}
    KINDS["twice"] = KINDS["nf4"] | {"compress_statistics": True}
    KINDS["fp16 bytes"] = KINDS["in a float's bytes"] | {"quant_storage": torch.float16}
    pairs = ("nf4", "fp4"), ("nf4", "twice"), ("twice", "nf4"), ("in a float's bytes", "fp16 bytes")
    for index, (saved, loaded) in enumerate(pairs):
        engine_of(quantised(saved), 3).save_checkpoint(place := folder / f"other{index}")
        engine = engine_of(model := quantised(loaded), 3)
        before = whole_state(model)
        with pytest.raises(CheckpointError, match=r"0\.base\.weight.* quantised in another way"):
            engine.load_checkpoint(place, load_module_strict=False)
        assert_same_bytes(whole_state(model), before)


class Wrapper(torch.Tensor):
    """It keeps its values in another tensor, as torchao's and quanto's weights do."""

    @staticmethod
    def __new__(cls, codes):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes):
        self.codes = codes

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        assert func is torch.ops.aten.detach.default
        return cls(args[0].codes)


def wrapped_tensors_are_refused():
    for stage in (0, 3):
        with anyzero.zero.Init(enabled=stage == 3):
            model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
            model[1].weight = nn.Parameter(Wrapper(torch.ones(4, 4).char()), requires_grad=False)
        with pytest.raises(ConfigError, match=r"1\.weight is a Wrapper .* bitsandbytes"):
            engine_of(model, stage)


def a_large_parameter_leaves_init_in_pieces():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(1201, 1003), nn.Linear(1, 1))

    with anyzero.zero.Init():
        with anyzero.zero.Init():
            model = build()
        assert all(map(is_placeholder, model.parameters()))
    start(model.bfloat16(), 3)
    assert_same(weights(model), weights(build().bfloat16()))


def other_libraries_keep_their_scales():
    """As transformers leaves a layer in fp8, and one of GPTQ."""
    model = nn.Sequential(nn.Linear(4, 4), fp8 := nn.Linear(4, 4), gptq := nn.Module())
    model.is_quantized, scales = True, torch.tensor([1 / 3, 1 / 7])
    fp8.weight = nn.Parameter(torch.ones(4, 4).to(torch.float8_e4m3fn), requires_grad=False)
    fp8.weight_scale_inv = nn.Parameter(scales.clone(), requires_grad=False)
    gptq.register_buffer("qweight", torch.ones(4, dtype=torch.int32))
    gptq.register_buffer("scales", scales.clone())
    warns = pytest.warns(AnyzeroWarning, match=r"2\.qweight .* whole")
    with nullcontext() if dist.get_rank() else warns:
        engine_of(model, 3, bf16={"enabled": True}, data_types={"buffer_dtype": "bf16"})
    state = whole_state(model)
    assert_same([state["1.weight_scale_inv"], state["2.scales"]], [scales, scales])
    assert state["0.weight"].dtype == state["1.bias"].dtype == torch.bfloat16


def test_layers_on_gloo(subtests, tmp_path):
    scenarios = for_each(KINDS, every_stage_starts_from_rank_zeros_base)
    for kind in ("fp4, twice quantised", "8 bits"):
        scenarios[f"{kind}, Init"] = partial(init_shards_it_whenever_it_is_quantised, kind)
    for kind in ("in a float's bytes", "8 bits"):
        scenarios[f"{kind}, checkpoints"] = partial(a_checkpoint_has_the_scales, kind, tmp_path)
    scenarios["another quantisation"] = partial(another_quantisation_is_refused, tmp_path)
    others = (
        no_precision_casts_the_codes_or_the_scales,
        evaluating_does_not_repack_the_weights,
        gathering_a_weight_gathers_its_scales,
        a_modifier_spreads_the_scales_with_the_codes,
        a_server_is_sent_no_scales,
        backward_keeps_no_unit_whole,
        wrapped_tensors_are_refused,
        other_libraries_keep_their_scales,
    )
    scenarios |= {function.__name__: function for function in others}
    run_scenarios(subtests, partial(run_on, "gloo", 2), scenarios)


@pytest.mark.parametrize(("setup", "ranks"), [("shm", 3), ("sim", 2)])
def test_layers_on_other_setups(setup, ranks, subtests):
    kinds = ["fp4, twice quantised"]
    scenarios = for_each(kinds, every_stage_starts_from_rank_zeros_base, [2, 3])
    scenarios["in pieces"] = a_large_parameter_leaves_init_in_pieces
    run_scenarios(subtests, partial(run_on, setup, ranks), scenarios)
