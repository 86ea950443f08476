"""Gradients that wait on their rank for one reduction give the step that they always would."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyzero
from anyzero import comm, utils
from tests.offload.support import Offloading
from tests.support.models import LanguageModel, tokens_for
from tests.support.parity import Recipe, assert_matches_reference, sgd, weights_of
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import SETUPS, STAGES, run_on

MODEL = partial(LanguageModel, depth=2)
THREE = Recipe(model=MODEL, accumulation=3, steps=2, clipping=0.5)
ONE = Recipe(model=MODEL, steps=2, clipping=0.5)


def in_one_block(engine, losses):
    with engine.coalesce_grad_reduction():
        for loss in losses:
            engine.backward(loss / 3)
    engine.step()


def in_nested_blocks_and_outside(engine, losses):
    (next(losses) / 3).backward()
    with engine.coalesce_grad_reduction():
        with engine.coalesce_grad_reduction():
            (next(losses) / 3).backward()
        with engine.no_sync():
            (next(losses) / 3).backward()
    engine.step()


def with_a_read_and_the_step_inside(engine, losses):
    with engine.coalesce_grad_reduction():
        for loss in losses:
            engine.backward(loss / 3)
            assert utils.safe_get_full_grad(engine.module.norm.bias).any()
        engine.step()


def after_an_error_and_a_false_start(engine, losses):
    with engine.coalesce_grad_reduction():
        engine.backward(engine(tokens_for(9, 9, 9).to(engine.device)))
        engine.module.blocks.zero_grad()
        assert utils.safe_get_full_grad(engine.module.blocks[0].up.bias) is None
        engine.backward(engine(tokens_for(9, 9, 9).to(engine.device)))
        engine.zero_grad()
    with pytest.raises(KeyError), engine.coalesce_grad_reduction():
        for loss in losses:
            engine.backward(loss / 3)
        raise KeyError
    engine.step()


def with_more_passes_on_one_rank(engine, losses):
    times = 1 + engine.global_rank
    with engine.coalesce_grad_reduction():
        for loss in losses:
            for _ in range(times):
                engine.backward(loss / (3 * times), retain_graph=True)
    comm.barrier()
    engine.step()


WAYS = {
    way.__name__: way
    for way in (
        in_one_block,
        in_nested_blocks_and_outside,
        with_a_read_and_the_step_inside,
        after_an_error_and_a_false_start,
        with_more_passes_on_one_rank,
    )
}


def train(engine, way):
    norms = []
    for step in range(THREE.steps):
        batches = (tokens_for(step, micro, engine.global_rank) for micro in range(3))
        way(engine, (engine(batch.to(engine.device)) for batch in batches))
        norms.append(engine.get_global_grad_norm())
    return weights_of(engine), norms


def coalesce(name):
    stages = STAGES if WAYS[name] is in_one_block else [1, 3]
    return [train(ONE.new_engine(stage), WAYS[name]) for stage in stages]


def coalesce_with_offload():
    offload = {"offload_optimizer": {"device": "cpu"}}
    recipe = Offloading(model=MODEL, clipping=0.5, offload=offload)
    return [train(recipe.new_engine(2), in_one_block)]


@pytest.mark.parametrize("setup", SETUPS)
def test_every_way_of_coalescing_equals_one_large_batch(setup, subtests):
    scenarios = for_each(WAYS, coalesce) | {"offloaded": coalesce_with_offload}
    run_scenarios(
        subtests,
        partial(run_on, setup, 2),
        scenarios,
        lambda _, results: assert_matches_reference(THREE, results),
    )


def reductions_so_far():
    summary = comm.log_summary(return_dict=True)["summary"]
    return sum(row["count"] for row in summary["reduce_scatter_tensor"].values())


def three_passes_take_the_reductions_of_one():
    comm.configure(enabled=True)
    for stage in (2, 3):
        engine = ONE.new_engine(stage)
        comm.reset_log()
        engine.backward(engine(tokens_for(0, 0, 0)))
        of_one, idle = reductions_so_far(), engine.footprint().scratch
        with engine.coalesce_grad_reduction():
            for _ in range(3):
                engine.backward(engine(tokens_for(0, 0, 0)))
            assert reductions_so_far() == of_one > 0
            whole = 4 * sum(p.numel() for p in ONE.new_model().parameters())
            assert engine.footprint().scratch == idle + whole
        assert reductions_so_far() == 2 * of_one
    comm.configure(enabled=False)


def scale_engine(**config):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    config = Recipe().config(2) | config
    return anyzero.initialize(model=model, optimizer=sgd(model), config=config)[0]


def the_sum_is_as_exact_as_the_config_says():
    engine = scale_engine(bf16={"enabled": True})
    with engine.coalesce_grad_reduction():
        for value in (512, 1, 1, 1, 1):  # in bf16, 512 + 1 is 512
            engine.backward(engine(torch.tensor([value], dtype=torch.bfloat16)).sum())
    assert utils.safe_get_full_grad(engine.module.weight) == 516


def a_critic_drops_only_the_other_engines_gradients():
    critic, other = scale_engine(gradient_accumulation_steps=2), scale_engine()
    own = torch.tensor([2.0 + 4 * dist.get_rank()])
    with critic.coalesce_grad_reduction():
        critic.backward(critic(own).sum())
        critic.step()
        other.backward(critic(other(100 * own)).sum())
        critic.zero_grad()
        critic.backward(critic(own).sum())
    assert utils.safe_get_full_grad(critic.module.weight) == 4


def test_what_coalescing_sends_and_keeps(subtests):
    scenarios = [
        three_passes_take_the_reductions_of_one,
        the_sum_is_as_exact_as_the_config_says,
        a_critic_drops_only_the_other_engines_gradients,
    ]
    run_scenarios(subtests, partial(run_on, "gloo", 2), scenarios)
