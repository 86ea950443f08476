"""fp16 trains as fp32 does, and a step that is not finite is skipped by every rank."""

import logging
import math
from dataclasses import replace
from functools import partial
from logging.handlers import BufferingHandler

import pytest
import torch
from torch import optim

from anyzero.config import parse_config
from anyzero.errors import AnyzeroError, ConfigError
from anyzero.optim.loss_scaler import LossScaler
from tests.optim.support import (
    RANKS,
    Small,
    assert_within_fp16_rounding,
    from_caller,
    from_config,
    own_state,
)
from tests.support.models import tokens_for
from tests.support.parity import Recipe, adamw, run_steps, train_each, weights_of
from tests.support.ranks import run_ranks
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import STAGES, run_on

FAINT = 2.0**-24  # the smallest number in fp16


class Faint(Small):
    """Unless its loss is scaled, every gradient rounds to 0 in fp16."""

    def forward(self, tokens):
        return super().forward(tokens) * FAINT


def configured(recipe, **sections):
    return replace(recipe, extra_config=recipe.extra_config | sections)


def in_fp16(recipe, **settings):
    return configured(recipe, fp16={"enabled": True, **settings})


ADAMW = Recipe(Small, adamw, clipping=0.3, accumulation=2)
FAINT_SGD = from_caller(optim.SGD, Faint, clipping=0, lr=0.1 / FAINT)
SCALED = {
    "fixed": in_fp16(ADAMW, loss_scale=100),
    "growing": in_fp16(FAINT_SGD, initial_scale_power=32, loss_scale_window=1),
    "unfused": in_fp16(from_caller(optim.RMSprop, eps=0.1), initial_scale_power=8),
    "autocast": configured(
        FAINT_SGD, torch_autocast={"enabled": True, "dtype": "fp16"}, fp16={"loss_scale": 2**32}
    ),
}


def train_scaled(name):
    return train_each(SCALED[name], STAGES if name == "growing" else [3])


@pytest.mark.parametrize("setup", RANKS)
def test_fp16_follows_the_reference_and_reports_unscaled_norms(setup, subtests):
    def check(name, results):
        assert_within_fp16_rounding(SCALED[name], results[0], len(results))

    names = [name for name in SCALED if (setup, name) != ("sim", "autocast")]
    launch = partial(run_on, setup, RANKS[setup])
    run_scenarios(subtests, launch, for_each(names, train_scaled), check, timeout=300)


def step_badly(engine, value=math.inf):
    """Only the last rank has a bad gradient, and only for one small parameter."""
    is_last = engine.global_rank == engine.world_size - 1
    hook = engine.module.blocks[1].down.bias.register_hook(lambda g: g + (value if is_last else 0))
    try:
        engine.backward(engine(tokens_for(0, 0, engine.global_rank).to(engine.device)))
        engine.step()
    finally:
        hook.remove()


def everything_of(engine):
    weights = {name: values.tolist() for name, values in weights_of(engine).items()}
    return weights, own_state(engine), engine.lr_scheduler.state_dict(), engine.get_lr()


def skip_bad_steps():
    logging.getLogger("anyzero").addHandler(log := BufferingHandler(100))
    schedule = {"type": "LRRangeTest", "params": {"lr_range_test_step_size": 1}}
    fused, lamb, muon = (
        configured(from_config(name, {}), scheduler=schedule) for name in ("Adam", "Lamb", "Muon")
    )
    cases = [(in_fp16(fused, initial_scale_power=8), stage) for stage in STAGES]
    cases += [(replace(fused, bf16=True), stage) for stage in STAGES]
    cases += [(fused, 2), (in_fp16(lamb, loss_scale=8), 3), (replace(muon, bf16=True), 1)]
    for recipe, stage in cases:
        engine = recipe.new_engine(stage)
        run_steps(engine, [0])
        before, scale = everything_of(engine), engine.optimizer.loss_scale
        log.flush()
        for value in math.inf, math.nan:
            step_badly(engine, value)
            assert engine.optimizer.overflow
        assert (engine.skipped_steps, everything_of(engine)) == (2, before)
        messages = [record.getMessage() for record in log.buffer]
        assert sum("blocks.1.down.bias was infinite or NaN" in text for text in messages) == 2
        assert engine.optimizer.loss_scale == (128 if scale == 256 else scale)
        if stage == 3:
            undisturbed = recipe.new_engine(stage)
            run_steps(undisturbed, [0])
            undisturbed.optimizer.load_settings(engine.optimizer.settings())  # for the loss scale
            for each in engine, undisturbed:
                run_steps(each, [1])
            assert everything_of(engine) == everything_of(undisturbed)


@pytest.mark.parametrize("setup", RANKS)
def test_one_ranks_bad_gradient_skips_the_step_on_all_and_leaves_no_trace(setup):
    run_on(setup, RANKS[setup], skip_bad_steps, timeout=300)


def reach_the_floor():
    recipe = in_fp16(Recipe(Small), initial_scale_power=3, min_loss_scale=3, hysteresis=1)
    for stage in STAGES:
        engine = recipe.new_engine(stage)
        for expected in 4, 3:
            step_badly(engine)
            assert engine.optimizer.loss_scale == expected
        with pytest.raises(AnyzeroError, match=r"blocks\.1\.down\.bias .* at its floor, 3,"):
            step_badly(engine)
        run_steps(engine, [0])
        assert not engine.optimizer.overflow


def test_at_the_scales_floor_every_rank_names_the_parameter():
    run_ranks(3, reach_the_floor)


def step_without_backward():
    for recipe in Recipe(Small, adamw), from_caller(optim.RMSprop):
        recipe = in_fp16(recipe, initial_scale_power=4, loss_scale_window=1)
        engine = configured(recipe, scheduler={"type": "WarmupLR"}).new_engine(2)
        run_steps(engine, range(3))
        before = everything_of(engine), engine.optimizer.settings(), engine.global_steps
        engine.step()
        assert (everything_of(engine), engine.optimizer.settings(), engine.global_steps) == before


def test_a_step_with_no_backward_changes_nothing():
    run_ranks(2, step_without_backward)


@pytest.mark.parametrize(
    ("hysteresis", "consecutive", "powers"),
    [  # the scale after each step in DeepSpeed 0.20.3, as a power of two in hexadecimal
        (1, False, "88777766555566543322223334"),
        (2, False, "88888877666677765544445556"),
        (3, True, "8888888888889999888888999a"),
    ],
)
def test_the_scale_moves_as_deepspeeds_does(hysteresis, consecutive, powers):
    fp16 = {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 3}
    fp16 |= {"hysteresis": hysteresis, "consecutive_hysteresis": consecutive}
    config, state = parse_config({"fp16": fp16}), None
    for step, power in zip("..x...x.x.....xxx.x.......", powers, strict=True):
        scaler = LossScaler(config, torch.device("cpu"))  # a new one each time, as after a restart
        scaler.load(state)
        scaler.update(overflow=step == "x")
        assert scaler.scale == 2 ** int(power, 16)
        state = scaler.state()


@pytest.mark.parametrize(
    ("fp16", "message"),
    [
        ({"loss_scale": -1}, "fp16.loss_scale is -1"),
        ({"loss_scale": math.inf}, "fp16.loss_scale is inf"),
        ({"loss_scale_window": 0}, "fp16.loss_scale_window is 0"),
        ({"min_loss_scale": 0}, "fp16.min_loss_scale is 0"),
        ({"initial_scale_power": 2000}, "fp16.initial_scale_power is 2000"),
    ],
)
def test_bad_settings_are_named(fp16, message):
    with pytest.raises(ConfigError, match=message):
        parse_config({"fp16": {"enabled": True, **fp16}})
