"""Teachers, chains of engines, plain `backward()`, and engines that come and go."""

import copy
import gc
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anyzero
from anyzero.errors import AnyzeroError
from tests.support.awkward import Affine, ReadsFromOutside
from tests.support.gathered import Gauge, plainly, through_the_engine, train_gauged
from tests.support.models import Block, tokens_for
from tests.support.parity import Recipe, run_steps, weights_of
from tests.support.scenarios import run_scenarios
from tests.support.setups import SETUPS, STAGES, run_on
from tests.zero.test_memory import live_bytes

RANKS, STEPS = 2, 3


class Teacher(ReadsFromOutside):
    @property
    def outsiders(self):
        return self.blocks[0].up.weight, self.blocks[3].norm.weight

    def forward(self, x):
        norm = self.blocks[3].norm
        return Affine.apply(self.body(x), norm.weight, norm.bias)


def stack():
    return nn.Sequential(*(Block(19) for _ in range(5)))


def inputs_for(step, rank):
    return torch.randn(3, 5, 19, generator=torch.Generator().manual_seed(10 * step + rank))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def start(model, stage, trains=True):
    optimizer = sgd(model) if trains else None
    return anyzero.initialize(model=model, optimizer=optimizer, config=Recipe().config(stage))[0]


def train_together(models, stages, trained, loss_of, backward):
    """One loss through two engines. Returns the bytes gathered and alive after each step."""
    references = copy.deepcopy(models)
    engines = [start(*arguments) for arguments in zip(models, stages, trained, strict=True)]
    gauges, held = [Gauge(engine) for engine in engines], []
    for step in range(STEPS):
        x = inputs_for(step, engines[0].global_rank).to(engines[0].device)
        backward(engines[0], loss_of(*engines, x))
        for rank in range(RANKS):
            (loss_of(*references, inputs_for(step, rank)) / RANKS).backward()
        for engine, reference, trains in zip(engines, references, trained, strict=True):
            if trains:
                engine.step()
                sgd(reference).step()
            reference.zero_grad()
        torch.distributed.barrier()
        held.append((sum(gauge.now for gauge in gauges), live_bytes()))
    assert held == [(0, held[0][1])] * STEPS, held
    for engine, reference, gauge in zip(engines, references, gauges, strict=True):
        torch.testing.assert_close(weights_of(engine), dict(reference.named_parameters()))
        assert all(parameter.grad is None for parameter in engine.parameters())
        assert gauge.peak <= gauge.bound, (loss_of, gauge.peak, gauge.bound)


def teach():
    def through_the_teacher(student, teacher, x):
        return teacher(student(x)).square().mean()

    def imitating(mode):
        def loss_of(student, teacher, x):
            with mode():
                target = teacher(x)
            return F.mse_loss(student(x), target.detach().clone())

        return loss_of

    modes = [torch.no_grad, torch.inference_mode, nullcontext]
    for loss_of in (through_the_teacher, *map(imitating, modes)):
        for is_frozen in (True, False):
            torch.manual_seed(0)
            teacher = Teacher(depth=9).requires_grad_(not is_frozen)
            train_together([stack(), teacher], [3, 3], [True, False], loss_of, through_the_engine)


def chain():
    def loss_of(first, second, x):
        return second(first(x)).square().mean()

    for stages in ([0, 3], [1, 2], [3, 1], [3, 3]):
        for backward in (through_the_engine, plainly):
            torch.manual_seed(0)
            train_together([stack(), stack()], stages, [True, True], loss_of, backward)


def come_and_go():
    before = live_bytes()
    for stage in STAGES * 2:
        engine = Recipe().new_engine(stage)
        run_steps(engine, [0])
        assert live_bytes() > before
        if stage % 2:  # forgetting an engine frees it too
            engine.destroy()
        torch.distributed.barrier()
        del engine
        assert live_bytes() == before


def scale_by_hand():
    recipe = Recipe(accumulation=2, extra_config={"fp16": {"enabled": True, "loss_scale": 128}})
    for stage in STAGES:
        engine = recipe.new_engine(stage)
        scaled = train_gauged(engine, recipe, lambda engine, loss: engine.scale(loss).backward())
        expected = train_gauged(recipe.new_engine(stage), recipe)
        assert scaled.norms == pytest.approx(expected.norms, rel=1e-2)
        torch.testing.assert_close(scaled.weights, expected.weights, atol=1e-3, rtol=0)
    engine = recipe.new_engine(3)
    with pytest.raises(AnyzeroError, match=r"engine\.scale"):
        engine(tokens_for(0, 0, 0).to(engine.device)).backward()


def counting_only_its_own(scenario):
    gc.collect()
    gc.freeze()  # leaves what the imports made out of every count
    scenario()


@pytest.mark.parametrize("setup", SETUPS)
def test_each_engine_matches_its_reference_and_memory_stays_flat(setup, subtests):
    scenarios = {
        scenario.__name__: partial(counting_only_its_own, scenario)
        for scenario in (come_and_go, teach, chain, scale_by_hand)
    }
    run_scenarios(subtests, partial(run_on, setup, RANKS), scenarios, timeout=600)
