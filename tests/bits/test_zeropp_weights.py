"""Who sees rounded weights, and who sees exact ones. Rounding never reaches the shards."""

import io
import logging
import warnings
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyzero
from anyzero.config import parse_config
from anyzero.errors import AnyzeroWarning, ConfigError
from anyzero.utils import safe_set_full_fp32_param
from anyzero.zero import GatheredParameters
from tests.bits.zeropp import (
    DTYPES,
    LOCO,
    Reference,
    Run,
    as_the_model_sees,
    assert_same,
    reference_weights,
    run_steps,
)
from tests.support.models import LanguageModel, tokens_for
from tests.support.parity import weights_of
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on


def trained(run):
    engine = run.new_engine()
    run_steps(engine, run, range(1))
    return engine


def seen_in_forward(engine):
    """The weights that each layer computes with."""
    seen, names = {}, {p: name for name, p in engine.module.named_parameters()}

    def look(module, _):
        seen.update({names[p]: p.detach().cpu().clone() for p in module.parameters(recurse=False)})

    hooks = [module.register_forward_pre_hook(look) for module in engine.module.modules()]
    with torch.no_grad():
        engine(tokens_for(0, 0, 0).to(engine.device))
    for hook in hooks:
        hook.remove()
    return seen


def all_rounded(weights, dtype=torch.float32):
    return {name: as_the_model_sees(values, dtype) for name, values in weights.items()}


def a_rank_alone_sees_the_same_and_saves_exact_weights(run):
    engine = trained(run)
    exact, dtype = weights_of(engine), DTYPES[run.dtype]
    assert_same(seen_in_forward(engine), all_rounded(exact, dtype))
    if dist.get_rank() == 1:
        assert_same(seen_in_forward(engine), all_rounded(exact, dtype))
        torch.save(engine.module.state_dict(), file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()))
        assert_same({n: saved[n] for n in exact}, {n: w.to(dtype) for n, w in exact.items()})
    dist.barrier()


def gathered_parameters_are_exact():
    engine = trained(Run())
    exact = weights_of(engine)
    with GatheredParameters(engine.module.parameters(), modifier_rank=0):
        assert_same(seen_in_forward(engine), exact)
    assert_same(weights_of(engine), exact)


class Generates(LanguageModel):
    def __init__(self):
        super().__init__(depth=2)

    @torch.no_grad()
    def generate(self, tokens):
        return [self(tokens).cpu() for _ in range(2)]


def generate_sees_rounded_weights():
    engine, plain = trained(Run(model=Generates)), Generates()
    plain.load_state_dict(all_rounded(weights_of(engine)), strict=False)
    tokens = tokens_for(0, 0, dist.get_rank())
    assert_same(engine.module.generate(tokens.to(engine.device)), plain.generate(tokens))


def warns_on_rank_0(match):
    return pytest.warns(AnyzeroWarning, match=match) if dist.get_rank() == 0 else nullcontext()


def below_stage_3_saves_are_exact_and_a_state_dict_warns(folder):
    engine = trained(Run(2, dtype="bf16"))
    exact = {name: values.bfloat16() for name, values in weights_of(engine).items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This state_dict")
        engine.save_16bit_model(folder, "model.bin")
        engine.save_checkpoint(folder)
        engine.load_checkpoint(folder)
    if dist.get_rank() == 0:
        saved = torch.load(folder / "model.bin")
        assert_same({name: saved[name] for name in exact}, exact)
    with warns_on_rank_0("This state_dict has weights that are rounded"):
        engine.module.state_dict()
    engine.destroy()
    with warns_on_rank_0("This state_dict has weights that are rounded"):
        engine.module.state_dict()


def below_stage_3_nothing_is_rounded_unless_it_is_allowed():
    run = Run(2, weights=False, steps=1, zero={"zero_quantized_weights": True})
    engine = trained(run)
    state, expected = engine.module.state_dict(), reference_weights(run, dist.get_world_size())
    assert_same({name: state[name].cpu() for name in expected}, expected)


def a_model_made_in_shards_trains_alike():
    run = Run(loco=LOCO)
    with anyzero.zero.Init(config_dict_or_path=run.config()):
        model = run.new_model()
    engine = anyzero.initialize(model=model, config=run.config())[0]
    reference = Reference(run, dist.get_world_size())
    reference.masters.load_state_dict(weights_of(engine), strict=False)
    assert not torch.equal(first := reference.weights["embed.weight"], as_the_model_sees(first))
    for step in range(2):
        run_steps(engine, run, [step])
        reference.step(step)
    assert_same(weights_of(engine), reference.weights)


class WritesBack(LanguageModel):
    """Its forward writes to each of a layer's weights, but changes only one."""

    def __init__(self):
        super().__init__(depth=2)
        self.blocks[0].up.register_forward_pre_hook(self.edit)

    def edit(self, layer, _):
        with GatheredParameters(layer.bias, modifier_rank=0):
            layer.bias.data = layer.bias.data.clone()
        layer.weight.data.mul_(1)
        layer.weight.data[0, 0] = 5.0


def only_what_forward_changes_replaces_exact_weights(run):
    engine = replace(run, model=WritesBack).new_engine()
    expected = weights_of(engine)
    expected["blocks.0.up.weight"][0, 0] = 5.0
    for _ in range(4):
        with torch.no_grad():
            engine(tokens_for(0, 0, 0).to(engine.device))
        assert_same(weights_of(engine), expected)


def a_scripts_edits_below_stage_3_are_kept_and_nothing_else_is_lost(dtype):
    engine = trained(Run(2, dtype=dtype))
    model, expected = engine.module, weights_of(engine)
    model.load_state_dict({name: values.clone() for name, values in model.state_dict().items()})
    assert_same(weights_of(engine), expected)

    outlier = torch.full((39,), 1e-3).index_fill(0, torch.tensor(0), 9.0)
    safe_set_full_fp32_param(model.blocks[0].up.bias, outlier)
    run_steps(engine, Run(), range(1))
    expected = weights_of(engine)
    assert (model.blocks[0].up.bias == 0).any(), "so zeroing it changes only some of its values"
    model.blocks[0].up.bias.data.zero_()
    with torch.no_grad():
        model.norm.weight[3] = 0.5
    expected["blocks.0.up.bias"].zero_()
    expected["norm.weight"][3] = 0.5
    assert_same(weights_of(engine), expected)


def editing_rounded_weights_at_every_step_draws_a_warning():
    engine = Run(1).new_engine()
    with patch.object(logging.getLogger("anyzero"), "warning") as warning:
        for step in range(4):
            engine.module.norm.weight.data.norm()
            engine.module.embed.weight.data.mul_(0.9)
            run_steps(engine, Run(), [step])
    assert [call.args[1] for call in warning.call_args_list] == ["embed.weight"]


class Routed(LanguageModel):
    def __init__(self):
        super().__init__(depth=3)

    def body(self, x):
        return self.blocks[2](self.blocks[self.route](x))


class RoutedReference(Reference):
    def _gradients(self, model, step, micro_step, rank):
        model.route = (rank * step) % 2
        return super()._gradients(model, step, micro_step, rank)


def ranks_that_take_different_paths_match_the_reference():
    run = Run(loco=LOCO, model=Routed)
    engine, reference = run.new_engine(), RoutedReference(run, dist.get_world_size())
    for step in range(4):
        engine.module.route = (dist.get_rank() * step) % 2
        run_steps(engine, run, [step])
        reference.step(step)
    assert_same(weights_of(engine), reference.weights)


def other_dtypes_go_exactly():
    def doubles():
        return nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3)).double()

    with warns_on_rank_0("has no effect"):
        engine = Run(model=doubles).new_engine()
    inputs = torch.ones(2, 5, dtype=torch.float64)
    assert_same(engine(inputs.to(engine.device)).cpu(), Run(model=doubles).new_model()(inputs))


ALONE = a_rank_alone_sees_the_same_and_saves_exact_weights
EDITS = a_scripts_edits_below_stage_3_are_kept_and_nothing_else_is_lost
WRITES = only_what_forward_changes_replaces_exact_weights
ON_HOST = {"offload_param": {"device": "cpu"}}
SCENARIOS = {
    "alone": partial(ALONE, Run(dtype="bf16", zero=ON_HOST)),
    "whole weights": gathered_parameters_are_exact,
    "generate": generate_sees_rounded_weights,
    "writes in forward": partial(WRITES, Run()),
    "writes in forward, offloaded": partial(WRITES, Run(dtype="bf16", zero=ON_HOST)),
    "writes in forward at stage 1": partial(WRITES, Run(1)),
    "edits in fp32": partial(EDITS, "fp32"),
    "edits in bf16": partial(EDITS, "bf16"),
    "repeated edits": editing_rounded_weights_at_every_step_draws_a_warning,
    "different paths": ranks_that_take_different_paths_match_the_reference,
    "not allowed": below_stage_3_nothing_is_rounded_unless_it_is_allowed,
    "zero.Init": a_model_made_in_shards_trains_alike,
    "fp64": other_dtypes_go_exactly,
}


@pytest.mark.parametrize(
    "setup", ["sim", *(pytest.param(name, marks=pytest.mark.sweep) for name in ("shm", "gloo"))]
)
def test_the_model_sees_rounded_weights_and_the_shards_stay_exact(subtests, setup, tmp_path):
    saved = partial(below_stage_3_saves_are_exact_and_a_state_dict_warns, tmp_path)
    run_scenarios(subtests, partial(run_on, setup, 2), SCENARIOS | {"saved": saved})


def test_so_it_is_where_groups_of_ranks_replicate_them():
    run_on("shm", 4, ALONE, Run(hpz=2))


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_rounding_again_changes_nothing(dtype):
    """Groups rely on it: one encodes a shard's exact weights, and the others its rounded ones."""
    generator = torch.Generator().manual_seed(0)
    scales = 10.0 ** torch.randint(-7, 4, (4096, 1), generator=generator)
    once = as_the_model_sees(torch.randn(4096, 128, generator=generator) * scales, dtype)
    assert_same(as_the_model_sees(once, dtype), once)


@pytest.mark.parametrize(
    ("stage", "quantised", "allowed", "message"),
    [
        (0, True, True, "zero_quantized_weights' has no effect at stage 0"),
        (1, True, False, "no effect at stage 1, .* with zero_optimization.allow_rounded"),
        (2, True, False, "no effect at stage 2, .* with zero_optimization.allow_rounded"),
        (2, False, True, "allow_rounded_parameters' has no effect without"),
    ],
)
def test_a_key_that_rounds_no_weights_draws_a_warning(stage, quantised, allowed, message):
    keys = {"zero_quantized_weights": quantised, "allow_rounded_parameters": allowed}
    with pytest.warns(AnyzeroWarning, match=message):
        parse_config({"zero_optimization": {"stage": stage, **keys}})


@pytest.mark.parametrize("loco", [{"err_beta": 1}, {"err_beta": -0.1}, {"reset_T": 0}])
def test_bad_feedback_is_refused_by_name(loco):
    with pytest.raises(ConfigError, match=f"zeropp_loco_param.{next(iter(loco))} is"):
        parse_config(Run(loco=loco).config())


def test_a_seed_with_nothing_to_round_draws_a_warning():
    with pytest.warns(AnyzeroWarning, match="rounding_seed' has no effect"):
        parse_config({"data_types": {"rounding_seed": 1}})


def test_feedback_with_nothing_to_feed_back_draws_a_warning():
    with pytest.warns(match="zeropp_loco_param' has no effect without zero_quantized_gradients"):
        parse_config(Run(gradients=False, loco={}).config())
