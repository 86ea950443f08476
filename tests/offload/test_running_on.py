"""An offloaded update goes on after its step, and nothing sees it half done."""

import threading
import time
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from anyzero.errors import DamagedStateError
from anyzero.optim.rules.fused import FusedRule
from anyzero.utils import safe_get_full_optimizer_state
from tests.offload.support import use_small_chunks
from tests.support import scripts
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

OPTIMIZER = {"offload_optimizer": {"device": "cpu"}, "overlap_param_gather": True}
BOTH = OPTIMIZER | {"offload_param": {"device": "cpu"}}


@contextmanager
def before_each_update(action):
    update = FusedRule._update_on_host

    def act_and_update(*args):
        action()
        update(*args)

    with patch.object(FusedRule, "_update_on_host", act_and_update):
        yield


def start(stage, zero, accumulation=1):
    model = scripts.mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, eps=0.01)
    return scripts.start(model, stage, optimizer, accumulation, zero)


def train(engine, steps):
    for step in steps:
        engine.backward(scripts.loss_of(engine, step))
        engine.step()


def the_step_returns_first(stage, zero):
    engine, gate = start(stage, zero), threading.Event()
    train(engine, range(2))
    opened = []
    with before_each_update(lambda: opened.append(gate.wait(20))):
        train(engine, [2])
        assert engine.was_step_applied()
        gate.set()
        train(engine, [3])
    assert opened and all(opened)


def with_slow_updates(stage, zero, folder):
    """Each use comes straight after a step, while the update is still asleep."""
    use_small_chunks()
    engine, seen = start(stage, zero, accumulation=2), []
    model, is_plain = engine.module, stage is None
    with before_each_update(partial(time.sleep, 0.01)):
        train(engine, range(6))
        if dist.get_rank() == 0:  # so it borrows the others' partitions
            with torch.no_grad():
                seen.append(engine(scripts.rows(0, engine)[:4]))
        dist.barrier()
        train(engine, range(6, 8))
        weight = model[4].weight
        state = engine.optimizer.state[weight] if is_plain else {}
        seen.append(state["exp_avg"].clone() if is_plain else whole_state(weight))
        train(engine, range(8, 10))
        if not is_plain:
            engine.save_checkpoint(folder)
            train(engine, range(2))
            engine.load_checkpoint(folder)
        train(engine, range(10, 12))
        return seen, scripts.weights(model)


def whole_state(parameter):
    return safe_get_full_optimizer_state(parameter, "exp_avg")


def fail_on_the_last_rank():
    if dist.get_rank() == dist.get_world_size() - 1:
        raise MemoryError("no room")


def a_failure_stops_the_save_until_a_load(stage, folder):
    engine = start(stage, OPTIMIZER)
    train(engine, range(3))
    engine.save_checkpoint(folder)
    before = scripts.weights(engine.module)
    with before_each_update(fail_on_the_last_rank):
        train(engine, [3])
        if dist.get_world_size() == 1:
            with pytest.raises(DamagedStateError, match="no room"):
                scripts.loss_of(engine, 4)
        with pytest.raises(DamagedStateError, match="no room"):
            engine.save_checkpoint(folder)
    engine.load_checkpoint(folder)
    torch.testing.assert_close(scripts.weights(engine.module), before, rtol=0, atol=0)
    train(engine, [3])


def a_load_straight_after_a_failure_mends_it(stage, folder):
    engine = start(stage, OPTIMIZER)
    train(engine, range(3))
    engine.save_checkpoint(folder)
    before = scripts.weights(engine.module)
    with before_each_update(fail_on_the_last_rank):
        train(engine, [3])
        engine.load_checkpoint(folder)
    torch.testing.assert_close(scripts.weights(engine.module), before, rtol=0, atol=0)
    train(engine, [3])


@pytest.mark.parametrize("ranks", [1, 2])
def test_updates_that_run_on(ranks, subtests, tmp_path):
    cases = {"stage 2": (2, OPTIMIZER), "stage 3": (3, OPTIMIZER), "with weights": (3, BOTH)}
    scenarios = {}
    for name, (stage, zero) in cases.items():
        slowly = partial(scripts.assert_as_plain, with_slow_updates, stage, zero, tmp_path / name)
        scenarios[f"{name}, slowly"] = slowly
        if stage == 3 or ranks == 1:  # at stage 2 the step must start the gathers
            scenarios[f"{name}, returning"] = partial(the_step_returns_first, stage, zero)
            scenarios[f"{name}, failing"] = partial(
                a_failure_stops_the_save_until_a_load, stage, tmp_path / f"failing {name}"
            )
    del scenarios["with weights, failing"]
    scenarios["loading"] = partial(a_load_straight_after_a_failure_mends_it, 3, tmp_path / "load")
    run_scenarios(subtests, partial(run_on, "sim", ranks), scenarios)
