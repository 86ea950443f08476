"""Ranks of a split model that disagree on where an accumulation ends get an error, and no hang."""

from dataclasses import replace
from functools import partial

import pytest
import torch.distributed as dist

from anyzero.errors import CommunicationError
from tests.parallel.plain_model import job_for
from tests.parallel.support import assert_matches, run_steps, tokens_for
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

JOB = replace(job_for(), accumulation=2, steps=1)  # ranks 0 and 1 are a tensor group


def loss_of(engine):
    return JOB.loss(engine, tokens_for(0, 0, engine.dp_rank))


def some_ranks_end_the_accumulation_early(stage, early):
    engine = replace(JOB, stage=stage).new_engine()
    loss = loss_of(engine)
    if dist.get_rank() in early:
        engine.set_gradient_accumulation_boundary(True)
    with pytest.raises(CommunicationError, match=r"last backward.* but rank \d .* in the middle"):
        engine.backward(loss)
    engine.set_gradient_accumulation_boundary(None)
    return run_steps(JOB, engine, [0])


def one_rank_of_a_group_runs_a_forward_instead(call):
    engine = replace(JOB, accumulation=1).new_engine()
    loss = loss_of(engine)
    if call == "step":
        engine.backward(loss)
    with pytest.raises(CommunicationError, match=rf"{call} .* but rank \d is in a forward"):
        if dist.get_rank() % 2:
            loss_of(engine)
        elif call == "step":
            engine.step()
        else:
            engine.backward(loss)


@pytest.mark.parametrize("setup", ["gloo", pytest.param("shm", marks=pytest.mark.sweep)])
def test_ranks_out_of_step_all_raise(subtests, setup):
    scenarios = {
        "within tensor groups": partial(some_ranks_end_the_accumulation_early, 1, (0, 2)),
        "between tensor groups": partial(some_ranks_end_the_accumulation_early, 2, (0, 1)),
        "a skipped step": partial(one_rank_of_a_group_runs_a_forward_instead, "step"),
        "a skipped backward": partial(one_rank_of_a_group_runs_a_forward_instead, "backward"),
    }

    def check(name, outcomes):
        if "groups" in name:  # nothing was lost, so training goes on
            assert_matches(JOB, outcomes)

    run_scenarios(subtests, partial(run_on, setup, 4), scenarios, check, timeout=60)
