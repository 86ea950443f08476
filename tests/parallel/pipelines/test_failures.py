"""When one rank of a pipeline fails, every rank stops and names it."""

import os
import time
from functools import partial
from itertools import islice

import pytest
import torch
import torch.distributed as dist

from anyzero.engine.pipeline import stopping
from anyzero.errors import AnyzeroError, CommunicationError
from tests.parallel.pipelines.support import Block, Model, assert_right, batches, job
from tests.parallel.support import run_steps
from tests.support.ranks import TRANSPORTS, run_ranks
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

GUILTY = 2


class Faulty(Block):
    """On one rank, it calls `fault` in its second forward, or in that one's backward."""

    fault, is_in_backward, calls = None, False, 0

    def forward(self, x):
        self.calls, x = self.calls + 1, super().forward(x)
        if Faulty.fault and self.calls == 2 and dist.get_rank() == GUILTY:
            x.register_hook(Faulty.fault) if Faulty.is_in_backward else Faulty.fault(x)
        return x


def refuse(tensor):
    raise ValueError("out of luck")


def die(tensor):
    os._exit(9)


def faulty_job(schedule, ranks, **settings):
    return job(schedule, ranks, model=partial(Model, block=Faulty), steps=1, **settings)


def assert_all_name_the_error(engine, where):
    is_guilty = dist.get_rank() == GUILTY
    told = f"Rank 2 raised ValueError in the {where} of stage \\d for micro-batch 1: out of luck"
    with pytest.raises(
        ValueError if is_guilty else CommunicationError, match="out of luck" if is_guilty else told
    ):
        engine.train_batch(batches(engine, step=7))


def raise_and_go_on(trained, where):
    engine, Faulty.fault, Faulty.is_in_backward = trained.new_engine(), refuse, where == "backward"
    assert_all_name_the_error(engine, where)
    Faulty.fault = None
    return run_steps(trained, engine, range(trained.steps))


def run_dry_and_go_on(trained):
    engine = trained.new_engine()
    data = islice(batches(engine), 3 if dist.get_rank() == 1 else None)
    with pytest.raises(StopIteration, match="data of rank 1 ended after 3 of the 5 micro-batches"):
        engine.train_batch(data)
    broken = (1 / (dist.get_rank() - 1) and batch for batch in batches(engine))
    with pytest.raises((ZeroDivisionError, CommunicationError), match="division by zero"):
        engine.train_batch(broken)
    with pytest.raises(CommunicationError, match="rank 3 is in eval_batch"):
        (engine.eval_batch if dist.get_rank() == 3 else engine.train_batch)(batches(engine))
    return run_steps(trained, engine, range(trained.steps))


@pytest.mark.parametrize("setup", ["shm", "gloo", "sim"])
def test_after_an_error_nothing_is_lost_and_training_goes_on(setup, subtests):
    cases = {
        "forward": (partial(raise_and_go_on, where="forward"), faulty_job("V", 4)),
        "backward": (partial(raise_and_go_on, where="backward"), faulty_job("1f1b", 2, stage=3)),
        "data": (run_dry_and_go_on, faulty_job("zero-bubble", 2)),
    }

    def check(name, outcomes):
        assert_right(cases[name][1], outcomes)

    scenarios = {name: partial(scenario, trained) for name, (scenario, trained) in cases.items()}
    run_scenarios(subtests, partial(run_on, setup, 4), scenarios, check)


def lose_a_rank(stages):
    engine, Faulty.fault = faulty_job("1f1b", stages).new_engine(), die
    with pytest.raises(CommunicationError, match="Rank 2 died"):
        engine.train_batch(batches(engine))


@pytest.mark.parametrize(("transport", "stages"), [("shm", 4), ("gloo", 2)])
def test_a_death_is_named_on_every_rank(transport, stages):
    run_ranks(4, lose_a_rank, stages, env=TRANSPORTS[transport], may_die=[GUILTY], timeout=60)


def raise_while_a_replica_waits(lingers):
    stopping.PATIENCE_SECONDS, stopping.GRACE_SECONDS = 1.0, 1.0 if lingers else 30.0
    streaming = faulty_job("1f1b", 2, stage=3, zero={"keep_gathered_bytes": 0})
    engine, Faulty.fault = streaming.new_engine(), refuse
    assert_all_name_the_error(engine, "forward")
    with pytest.raises(CommunicationError, match="out of luck"):
        engine.train_batch(batches(engine))
    time.sleep(5 if lingers else 0)
    return "stopped"


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_rank_in_a_collective_with_the_failed_one_names_it_once_that_has_gone(transport):
    run_ranks(4, raise_while_a_replica_waits, False, env=TRANSPORTS[transport], timeout=60)


def test_it_is_ended_if_the_failed_rank_stays():
    options = {"env": TRANSPORTS["gloo"], "may_die": [3], "timeout": 60}
    assert run_ranks(4, raise_while_a_replica_waits, True, **options) == ["stopped"] * 3 + [None]


class Penalised(Block):
    def forward(self, x):
        y = super().forward(x)
        (slope,) = torch.autograd.grad(
            y.sum(), self.outer.weight, create_graph=True, materialize_grads=True
        )
        return y + slope.mean()


def differentiate_in_forward():
    engine = job("zero-bubble", 2, model=partial(Model, block=Penalised)).new_engine()
    with pytest.raises(AnyzeroError, match=r"forward runs autograd.*1f1b"):
        engine.train_batch(batches(engine))


def test_zero_bubble_refuses_a_forward_that_differentiates():
    run_on("shm", 2, differentiate_in_forward)
