"""Ranks that do not call a layer alike get the right result, or an error that names the layer."""

import time
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

from anyzero.errors import CommunicationError
from anyzero.parallel.experts import meetings
from tests.parallel.experts.models import job, loss_of
from tests.parallel.support import assert_matches, run_steps, tokens_for
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

LAYER = r"layers\.0\.mlp\.experts"


def evaluate(engine):
    with torch.no_grad():
        return engine(tokens_for(9, 0, 0))


def evaluate_beside_a_barrier(job):
    engine = job.new_engine()
    if dist.get_rank() == 0:
        with pytest.raises(CommunicationError, match=f"{LAYER}.*Rank 1 is waiting for it"):
            evaluate(engine)
        with pytest.raises(CommunicationError, match=LAYER):
            engine.generate(tokens_for(9, 0, 0)[0], 2)
    dist.barrier()
    return run_steps(job, engine, range(job.steps))  # nothing has been lost


def evaluate_a_model_with_its_own_weights(job):
    """Stage 3 gathers those before the model's forward starts."""

    def with_a_weight():
        model = job.model()
        model.unused = torch.nn.Parameter(torch.ones(8))
        return model

    engine = replace(job, model=with_a_weight).new_engine()
    if dist.get_rank() == 0:
        with pytest.raises(CommunicationError, match=f"{LAYER}.*Rank 1 is waiting for it"):
            evaluate(engine)
    dist.barrier()
    torch.testing.assert_close(evaluate(engine), evaluate(job.new_model()))


def evaluate_beside_training(job):
    engine = job.new_engine()
    with pytest.raises(CommunicationError, match=f"{LAYER}, without gradients.*with gradients"):
        evaluate(engine) if dist.get_rank() == 0 else engine(tokens_for(0, 0, 1))
    return run_steps(job, engine, range(job.steps))


def evaluate_beside_a_save(job):
    """No count of the script's collectives shows that wait."""
    engine = job.new_engine()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(meetings, "DEADLOCK_SECONDS", 0.5)
        if dist.get_rank() == 0:
            with pytest.raises(CommunicationError, match=LAYER):
                evaluate(engine)
        engine._consolidated_16bit_state_dict()


def be_late(job):
    """A rank that only takes its time is waited for."""
    engine = job.new_engine()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(meetings, "DEADLOCK_SECONDS", 0)
        time.sleep(3 * dist.get_rank())
        return run_steps(job, engine, range(job.steps))


def call_another_layer(job):
    layer = job.new_engine().module.layers[dist.get_rank()]
    with pytest.raises(CommunicationError, match=rf"0 is in {LAYER}.*1 is in layers\.1\.mlp"):
        layer(torch.randn(3, 8), torch.arange(3))


def call_a_layer_once_more(job):
    layer = job.new_engine().module.layers[0].requires_grad_(False)
    call = partial(layer, torch.randn(3, 8, requires_grad=True), torch.arange(3))
    output = call()
    with pytest.raises(CommunicationError, match=f"Rank 1 is in the backward of {LAYER}"):
        call() if dist.get_rank() == 0 else output.sum().backward()


def generate_unevenly(job):
    engine, rank = job.new_engine(), dist.get_rank()
    prompt, count = tokens_for(0, 0, rank)[0], 1 + 4 * rank
    assert torch.equal(engine.generate(prompt, count), job.new_model().generate(prompt, count))
    with torch.inference_mode():
        torch.testing.assert_close(loss_of(engine, prompt), loss_of(job.new_model(), prompt))
    return run_steps(job, engine, range(job.steps))


def evaluate_after_the_other_has_left():
    engine = job("stacked", 2).new_engine()
    if dist.get_rank() == 0:
        with pytest.raises(CommunicationError, match=LAYER):
            evaluate(engine)


@pytest.mark.parametrize("setup", ["shm", pytest.param("gloo", marks=pytest.mark.sweep)])
def test_ranks_that_differ_never_hang(subtests, setup):
    stacked, listed = job("stacked", 2, stage=3), job("listed", 2, stage=3)
    cases = [
        (evaluate_beside_a_barrier, stacked),
        (evaluate_beside_a_save, listed),
        (evaluate_beside_training, stacked),
        (call_another_layer, job("listed", 2)),
        (call_a_layer_once_more, job("stacked", 2)),
        (generate_unevenly, stacked),
        (generate_unevenly, listed),
    ]
    if setup == "gloo":  # each takes seconds
        cases += [(evaluate_a_model_with_its_own_weights, stacked), (be_late, listed)]
    scenarios = {f"{f.__name__}, {each.model.args[0]}": partial(f, each) for f, each in cases}

    def check(name, outcomes):
        if outcomes[0] is not None:
            assert_matches(scenarios[name].args[0], outcomes)

    run_scenarios(subtests, partial(run_on, setup, 2), scenarios, check)


@pytest.mark.parametrize("setup", ["shm", pytest.param("gloo", marks=pytest.mark.sweep)])
def test_a_rank_that_has_left_is_noticed(setup):
    run_on(setup, 2, evaluate_after_the_other_has_left)
