"""Two things that DeepSpeed-Chat and OpenRLHF do to sharded parameters, and take for granted."""

import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero.errors import AnyzeroError, AnyzeroWarning
from anyzero.mesh._torch_private import store_of
from anyzero.zero import GatheredParameters, gathered_parameters
from tests.support.scenarios import run_scenarios
from tests.support.scripts import PLAIN, assert_as_plain, loss_of, mlp, start, weights
from tests.support.setups import SETUPS, run_on

SOME_RESIDENT = {"stage3_param_persistence_threshold": 20}


def untrained(stage):
    model = mlp()
    if stage is not PLAIN:
        zero = {"stage": stage, **SOME_RESIDENT}
        config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero}
        anyzero.initialize(model=model, config=config)
    return model


def keep_an_average(stage):
    engine, average = start(model := mlp(), stage, zero=SOME_RESIDENT), untrained(stage)
    for step in range(3):
        engine.backward(loss_of(engine, step))
        engine.step()
        for trained, averaged in zip(model.parameters(), average.parameters(), strict=True):
            with GatheredParameters([trained, averaged]):
                averaged.data.copy_(torch.lerp(trained.data, averaged.data, 0.5))
    return weights(model, average)


def a_moving_average_needs_no_modifier_rank():
    assert_as_plain(keep_an_average, 3)


def fill(parameter, value):
    parameter.data.fill_(value)


def changes_that_differ_are_dropped():
    model, rank = untrained(3), dist.get_rank()
    first, second = model[0].weight, model[2].weight
    edits = [  # each rank's
        (partial(fill, first, 0), partial(fill, first, 1)),
        (partial(fill, first, 0), partial(fill, second, 0)),
        (partial(fill, first, 0), lambda: None),
    ]
    with patience(3600):  # so no rank may wait for one that has only read
        for edit in edits:
            with warns_of_dropping(), GatheredParameters([first, second]):
                edit[rank]()
    torch.testing.assert_close(weights(model), weights(mlp()), rtol=0, atol=0)


def patience(seconds):
    return mock.patch.object(gathered_parameters, "PATIENCE_SECONDS", seconds)


def warns_of_dropping():
    return nullcontext() if dist.get_rank() else pytest.warns(AnyzeroWarning, match="dropped")


def a_dropped_change_does_not_cost_the_next():
    model, rank = untrained(3), dist.get_rank()
    first, second = model[0].weight, model[2].weight

    def one_rank_writes():
        with warns_of_dropping(), GatheredParameters(second), GatheredParameters(first):
            if rank == 0:
                fill(first, -1)

    def one_rank_raises():
        with suppress(KeyError), warns_of_dropping(), GatheredParameters(first):
            fill(first, -1)
            if rank == 1:
                raise KeyError

    def one_rank_is_late():
        with patience(0.1), warns_of_dropping(), GatheredParameters(first):
            fill(first, -1)
            if rank == 1:
                dist.barrier()
        if rank == 0:
            dist.barrier()

    with GatheredParameters(first, modifier_rank=0):
        fill(first, 0)
    for count, mishap in enumerate([one_rank_writes, one_rank_raises, one_rank_is_late], 1):
        with patience(3600):
            mishap()
            with GatheredParameters(first):
                with GatheredParameters(first):
                    first.data.add_(1)
                first.data.add_(1)
        assert (weights(model)[0] == 2 * count).all()


def an_average_leaves_nothing_in_the_store():
    weight, counts = (model := untrained(3))[0].weight, []
    for _ in range(2):
        for _ in range(10):
            with GatheredParameters(weight):
                weight.data.add_(1)
            weights(model)
        dist.barrier()
        counts.append(store_of(dist.group.WORLD).num_keys())
    assert counts[1] < counts[0] + 10  # the ranks' own messages come and go


def save_and_load(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


def save_alone(stage):
    """First while the other rank is in a collective call, and then while it is in a barrier."""
    engine, saved = start(model := mlp(), stage, zero=SOME_RESIDENT), []
    for step, wait in enumerate([partial(weights, model), dist.barrier]):
        engine.backward(loss_of(engine, step))
        engine.step()
        if dist.get_rank() == 0:
            saved.append(save_and_load(model.state_dict()))
        wait()
    engine.backward(loss_of(engine, 2))
    engine.step()
    return saved, save_and_load(model.state_dict())


def one_rank_can_save_a_state_dict():
    assert_as_plain(save_alone, 3)


def another_thread_cannot():
    """Its gathers would race with those of the training that goes on meanwhile."""
    start(model := mlp(), 3)
    with ThreadPoolExecutor() as pool, pytest.raises(AnyzeroError, match="GatheredParameters"):
        pool.submit(save_and_load, model.state_dict()).result()


def ranks_in_lockstep_cannot():
    start(model := mlp(), 3, ranks_may_diverge=False)
    if dist.get_rank() == 0:
        with pytest.raises(AnyzeroError, match="GatheredParameters"):
            save_and_load(model.state_dict())


@pytest.mark.parametrize("setup", SETUPS)
def test_they_work_as_in_plain_pytorch(subtests, setup):
    scenarios = [
        a_moving_average_needs_no_modifier_rank,
        changes_that_differ_are_dropped,
        a_dropped_change_does_not_cost_the_next,
        an_average_leaves_nothing_in_the_store,
        one_rank_can_save_a_state_dict,
        another_thread_cannot,
        ranks_in_lockstep_cannot,
    ]
    run_scenarios(subtests, partial(run_on, setup, 2), scenarios)
