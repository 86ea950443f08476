"""A write through `.data` takes effect, and a lost write or an empty read draws a warning."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyzero
from anyzero.zero import GatheredParameters
from tests.support.scenarios import run_scenarios
from tests.support.scripts import PLAIN, assert_as_plain, loss_of, mlp, start, weights
from tests.support.setups import STAGES, run_on

HALF = [{"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "loss_scale": 128}}]
RESIDENT = {"stage3_param_persistence_threshold": 1000}


def between_steps(stage, zero=(), **config):
    """One alias is taken afresh, and another is kept from the start. Swapping keeps every sum."""
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    engine = start(model, stage, optimizer, zero=RESIDENT | dict(zero), **config)
    kept = model[4].weight.data
    for step in range(4):
        if step == 1:
            model[0].weight.data[:4] = 0
        if step == 3:
            kept.copy_(kept.flip(0))
        engine.backward(loss_of(engine, step))
        engine.step()
    return weights(model)


def writes_between_steps_reach_the_masters():
    for stage in STAGES:
        assert_as_plain(between_steps, stage, tolerance=5e-3, **HALF[stage % 2])
    assert_as_plain(between_steps, 2, {"offload_optimizer": {"device": "cpu"}})


def clamp(layer):
    getattr(layer.weight, "da" + "ta").clamp_(-0.15, 0.15)


class Clamping(nn.Linear):
    def forward(self, x):
        clamp(self)
        return super().forward(x)


class PlainlyClamping(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.15, 0.15)
        return super().forward(x)


def in_forward(stage, layer=Clamping, backend=None, **config):
    model = mlp()
    model[2] = layer(13, 11)
    engine = start(model, stage, **config)
    if backend:  # the reference too, since a compiled forward may not see its own write
        model[2].forward = torch.compile(model[2].forward, backend=backend)
    for step in range(3):
        engine.backward(loss_of(engine, step))
        engine.step()
    return weights(model)


def writes_in_forward_are_kept():
    for stage in (1, 3):
        assert_as_plain(in_forward, stage)
        assert_as_plain(in_forward, stage, tolerance=1e-2, **HALF[0])


def writes_in_compiled_code_are_kept():
    for backend in ("aot_eager", "eager"):
        assert_as_plain(in_forward, 3, PlainlyClamping, backend)
        assert_as_plain(in_forward, 1, PlainlyClamping, backend, tolerance=1e-2, **HALF[0])


def gathering(stage, action, is_early=False):
    model = mlp()
    if stage is not PLAIN:
        anyzero.zero.Init(model) if is_early else start(model, stage)
        with GatheredParameters(model[0].weight):
            action(model[0].weight)
    return weights(model)


def a_dropped_edit_always_draws_the_warning():
    edits = [
        lambda p: p.data.copy_(torch.lerp(p.data, torch.ones_like(p), 0.5)),
        lambda p: [p.data[-1].zero_(), *(p.data for _ in range(50))],
        lambda p: setattr(p, "data", p.data * 2),
    ]
    for is_early in (False, True):
        for edit in edits:
            assert_as_plain(gathering, 3, edit, is_early, warns=["were dropped"])
        assert_as_plain(gathering, 3, lambda p: p.data.clone().zero_(), is_early)


def outside_forward(stage, action):
    engine = start(model := mlp(), stage)
    if stage is not PLAIN and dist.get_rank() == 0:
        action(model)
    engine.backward(loss_of(engine, 0))
    engine.step()
    return weights(model)


def carry_about(model):
    model.to(model[0].weight.device).train().requires_grad_(True)
    return repr(model[0].weight), model.state_dict(), model[0].weight.data.numel()


@torch.no_grad()
def an_empty_read_draws_a_warning():
    for read in (torch.norm, lambda p: p.detach().clone(), lambda p: torch.cat([p.data])):
        action = partial(lambda read, model: read(model[0].weight), read)
        with torch.enable_grad():
            assert_as_plain(outside_forward, 3, torch.no_grad()(action), warns=["was read outside"])
    with torch.enable_grad():
        assert_as_plain(outside_forward, 3, carry_about)


SCENARIOS = [
    writes_between_steps_reach_the_masters,
    writes_in_forward_are_kept,
    a_dropped_edit_always_draws_the_warning,
    an_empty_read_draws_a_warning,
]


@pytest.mark.parametrize("setup", ["shm", "gloo", "sim"])
def test_scripts_that_use_data(subtests, setup):
    scenarios = [*SCENARIOS, writes_in_compiled_code_are_kept] if setup == "gloo" else SCENARIOS
    run_scenarios(subtests, partial(run_on, setup, 2), scenarios, timeout=400)
