"""Gradients of embeddings travel as rows, and give what dense ones give."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn

from anyzero.hal.collectives.traffic import comms_logger
from anyzero.zero.reduce import rows
from tests.parallel.pipelines import support as pipelines
from tests.support.parity import (
    Recipe,
    adamw,
    assert_matches_reference,
    run_steps,
    train_each,
    weights_of,
)
from tests.support.scenarios import run_scenarios
from tests.support.setups import STAGES, run_on

ROWS, WIDTH = 2003, 19
KEY = {"sparse_gradients": True}


class Recommender(nn.Module):
    """A large table, a bag, and a table so small that it shares its flat. Id 0 is padding."""

    def __init__(self, sparse=False, head=None):
        super().__init__()
        self.items = nn.Embedding(ROWS, WIDTH, padding_idx=0, sparse=sparse)
        self.tags = nn.EmbeddingBag(501, WIDTH, sparse=sparse)
        self.kinds = nn.Embedding(53, WIDTH, sparse=sparse)
        self.score, self.head = nn.Linear(WIDTH, 3), head
        if head == "tied":
            self.output = nn.Linear(WIDTH, ROWS, bias=False)
            self.output.weight = self.items.weight

    def forward(self, ids):
        x = self.score.weight.new_ones(1, WIDTH)
        if len(ids):
            x = self.items(ids).mean(1) + self.tags(ids % 501) + self.kinds(ids[:, 0] % 53)
        loss = self.score(x).float().square().mean()
        if self.head:  # "functional" ties it where nothing can see that beforehand
            loss = loss + (x @ self.items.weight.T).float().logsumexp(-1).mean()
        return loss


def ids_for(step, micro_step, rank, shape=(3, 5)):
    generator = torch.Generator().manual_seed(10_000 * step + 100 * micro_step + rank)
    ids = torch.randint(ROWS, shape, generator=generator)
    ids[0, :3] = torch.tensor([0, ROWS - 1, ROWS - 1])
    return ids


def some_ranks_idle(step, micro_step, rank):
    """In the second step no rank looks anything up."""
    ids = ids_for(step, micro_step, rank)
    return ids if step != 1 and rank != step % 2 else ids[:0]


def only_padding(step, micro_step, rank):
    return ids_for(step, micro_step, rank) * (step != 1)


def nearly_all_rows(step, micro_step, rank):
    """One rank's list is short enough to send, but the lists together cover half of the table."""
    return ids_for(step, micro_step, rank, shape=(3, 300 if step else 3000))


SPARSE = Recipe(partial(Recommender, sparse=True), adamw, batch=ids_for, clipping=0.5)
BY_KEY = replace(SPARSE, model=Recommender, extra_config=KEY)
IN_GROUPS = {"stage": 3, "zero_hpz_partition_size": 2, "stage3_param_persistence_threshold": 0}
OFFLOADED = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
RECIPES = {
    "sparse=True": SPARSE,
    "the key, with accumulation": replace(BY_KEY, accumulation=2),
    "bf16": replace(BY_KEY, bf16=True),
    "ranks that look nothing up": replace(SPARSE, batch=some_ranks_idle, steps=4),
    "only padding": replace(SPARSE, batch=only_padding),
    "nearly all rows": replace(SPARSE, batch=nearly_all_rows),
    "a tied head": replace(SPARSE, model=partial(Recommender, sparse=True, head="tied")),
    "a hidden tie": replace(BY_KEY, model=partial(Recommender, head="functional")),
}


def with_dense_gradients(recipe):
    """torch can neither clip sparse gradients nor give them to Adam."""
    return replace(recipe, model=partial(recipe.model, sparse=False))


def assert_all_match(subtests, setup, ranks, recipes, stages):
    def check(name, results):
        assert_matches_reference(with_dense_gradients(recipes[name]), results)

    scenarios = {name: partial(train_each, recipe, stages) for name, recipe in recipes.items()}
    run_scenarios(subtests, partial(run_on, setup, ranks), scenarios, check)


@pytest.mark.parametrize(
    ("setup", "ranks"),
    [
        ("gloo", 3),
        pytest.param("gloo", 2, marks=pytest.mark.sweep),
        pytest.param("shm", 3, marks=pytest.mark.sweep),
    ],
)
def test_rows_give_the_dense_result(subtests, setup, ranks):
    assert_all_match(subtests, setup, ranks, RECIPES, STAGES)


def test_rows_race_with_nothing_on_a_device(subtests):
    """The simulator has no sparse tensors, so the key asks for rows."""
    recipes = {
        "on the device": replace(BY_KEY, batch=some_ranks_idle, steps=4),
        "offloaded": replace(BY_KEY, extra_config=KEY | {"zero_optimization": OFFLOADED}),
    }
    assert_all_match(subtests, "sim", 2, recipes, [0, 3])


@pytest.mark.sweep
def test_rows_with_weights_sharded_within_groups(subtests):
    recipe = replace(SPARSE, extra_config={"zero_optimization": IN_GROUPS})
    assert_all_match(subtests, "gloo", 4, {"hpZ": recipe}, [3])


@pytest.mark.sweep
def test_rows_in_a_pipeline_with_two_replicas(subtests):
    """Only the first stage has the table. One short micro-batch uses few enough of its rows."""
    untied = partial(pipelines.Model, is_tied=False)
    job = pipelines.job("1f1b", 2, config=KEY, model=untied, accumulation=1)
    pipelines.run_jobs(subtests, "gloo", 4, job.at_stages("rows", [0, 1, 3]))


class Blocking(nn.Module):
    """In backward, rank 1 waits in a barrier that rank 0 reaches only after reducing the table."""

    def __init__(self, sparse=True):
        super().__init__()
        self.start = nn.Parameter(torch.ones(WIDTH))
        self.items = nn.Embedding(ROWS, WIDTH, sparse=sparse)

    def forward(self, batch):
        ids, blocks = batch[:-1], batch[-1, 0] and torch.distributed.is_initialized()
        before = self.start * 2
        after = before + self.items(ids)
        if blocks:
            waiting = after if torch.distributed.get_rank() else before
            waiting.register_hook(lambda _: torch.distributed.barrier())
        return after.square().mean()


def blocking_once_on_schedule(step, micro_step, rank):
    return torch.cat([ids_for(step, micro_step, rank), torch.full((1, 5), int(step == 3))])


def test_a_rank_that_is_blocked_still_joins_in(subtests):
    recipe = replace(SPARSE, model=Blocking, batch=blocking_once_on_schedule, steps=5)
    assert_all_match(subtests, "gloo", 2, {"blocked": recipe}, [0, 2])


def raising_once(function, error):
    errors = [error]

    def call_or_raise(*args):
        if errors:
            raise errors.pop()
        return function(*args)

    return call_or_raise


def raise_between_collectives(stage, helper, error):
    """Rank 1 raises in a reduction that rank 0 goes on with. Both then take the step afresh."""
    engine = SPARSE.new_engine(stage)
    norms = run_steps(engine, range(2), ids_for)
    loss = engine(ids_for(7, 0, engine.global_rank))
    if engine.global_rank == 1:
        failing = patch.object(rows, helper, raising_once(getattr(rows, helper), error))
        with failing, pytest.raises(error):
            engine.backward(loss)
    else:
        engine.backward(loss)
    weights_of(engine)  # a collective call, in which rank 1 serves the rest of rank 0's backward
    engine.zero_grad()
    norms += run_steps(engine, [2], ids_for)
    return [(weights_of(engine), norms)]


def serve_in_inference_mode():
    """Rank 1 has no backward, and joins rank 0's reductions from within a collective call."""
    engine = SPARSE.new_engine(2)
    if engine.global_rank == 0:
        engine.backward(engine(ids_for(7, 0, 0)))
    with torch.inference_mode():
        weights_of(engine)
    engine.zero_grad()
    norms = run_steps(engine, range(3), ids_for)
    return [(weights_of(engine), norms)]


def test_no_rank_is_left_waiting_for_rows(subtests):
    scenarios = {
        "out of memory after the counts": partial(
            raise_between_collectives, 0, "_numbers_of", torch.OutOfMemoryError
        ),
        "Ctrl-C after the lists": partial(
            raise_between_collectives, 2, "_union", KeyboardInterrupt
        ),
        "in inference mode": serve_in_inference_mode,
    }

    def check(name, results):
        assert_matches_reference(with_dense_gradients(SPARSE), results)

    run_scenarios(subtests, partial(run_on, "gloo", 2), scenarios, check)


def bytes_of_a_step(recipe, stage):
    engine = recipe.new_engine(stage)
    comms_logger.tallies.clear()
    comms_logger.enabled = True
    engine.backward(engine(recipe.batch(0, 0, engine.global_rank)))
    comms_logger.enabled = False
    engine.destroy()
    return sum(size * tally.count for (_, size), tally in comms_logger.tallies.items())


def share_of_dense_bytes(recipe, stage):
    dense = replace(with_dense_gradients(recipe), extra_config={})
    return bytes_of_a_step(recipe, stage) / bytes_of_a_step(dense, stage)


def an_overflow_in_one_row_skips_the_step():
    engine = SPARSE.new_engine(0)
    before = engine.module.items.weight.clone()
    row = engine.module.items(torch.tensor([7])).sum()
    engine.backward(row * (torch.nan if engine.global_rank else 1))
    engine.step()
    assert engine.skipped_steps == 1
    assert torch.equal(engine.module.items.weight, before)
    run_steps(engine, range(1), ids_for)
    assert engine.was_step_applied()


def rows_are_fewer_bytes():
    for stage in (0, 2):
        assert share_of_dense_bytes(SPARSE, stage) < 0.05
        assert share_of_dense_bytes(BY_KEY, stage) < 0.05


def a_full_table_costs_no_more_than_a_dense_one():
    assert 0.8 < share_of_dense_bytes(RECIPES["nearly all rows"], 0) < 1.02


def test_what_is_sent(subtests):
    scenarios = [
        rows_are_fewer_bytes,
        a_full_table_costs_no_more_than_a_dense_one,
        an_overflow_in_one_row_skips_the_step,
    ]
    run_scenarios(subtests, partial(run_on, "gloo", 2), scenarios)
