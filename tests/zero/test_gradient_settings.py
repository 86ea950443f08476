"""`gradient_allreduce_op` and `managed_gradient_accumulation`."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from anyzero.errors import ConfigError
from tests.support.models import LanguageModel, tokens_for
from tests.support.parity import Recipe, weights_of
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import STAGES, run_on

RANKS = 2
PLAIN = Recipe(model=partial(LanguageModel, depth=2))
SUMMED = replace(PLAIN, accumulation=2, extra_config={"gradient_allreduce_op": "SUM"})
UNMANAGED = replace(PLAIN, accumulation=4, extra_config={"managed_gradient_accumulation": False})


def plain_weights(passes_of_each_step, divisor):
    model = PLAIN.new_model()
    optimizer = PLAIN.optimizer(model)
    for step, passes in enumerate(passes_of_each_step):
        losses = (model(tokens_for(step, m, rank)) for m in range(passes) for rank in range(RANKS))
        (sum(losses) / divisor).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: p.detach() for name, p in model.named_parameters()}


def backward(engine, step, micro_step):
    engine.backward(engine(tokens_for(step, micro_step, engine.global_rank).to(engine.device)))


def sum_over_ranks(stage):
    engine = SUMMED.new_engine(stage)
    for step in range(2):
        for micro_step in range(2):
            backward(engine, step, micro_step)
            if stage == 0 and micro_step == 1:  # what a script assigns is not summed again
                engine.module.norm.bias.grad = engine.module.norm.bias.grad.clone()
            engine.step()
    torch.testing.assert_close(weights_of(engine), plain_weights([2, 2], divisor=2))


def step_when_the_script_says(stage):
    engine, counts = UNMANAGED.new_engine(stage), [2, 5, 1]
    for step, passes in enumerate(counts):
        for micro_step in range(passes):
            backward(engine, step, micro_step)
        engine.step()
        assert engine.was_step_applied()
    assert (engine.global_steps, engine.global_samples) == (3, 8 * 3 * RANKS)
    torch.testing.assert_close(weights_of(engine), plain_weights(counts, divisor=4 * RANKS))


def below_stage_2_only_the_step_needs_other_ranks():
    engine = UNMANAGED.new_engine(1)
    if dist.get_rank() == 0:
        backward(engine, 0, 0)
    dist.barrier()
    engine.step()
    assert engine.global_steps == 1


def unmanaged_gradients_add_up_in_fp32():
    recipe = replace(UNMANAGED, model=partial(nn.Linear, 1, 1), accumulation=1, bf16=True)
    engine = recipe.new_engine(1)
    for value in (512, 1):
        engine.backward(engine(torch.tensor([value]).to(engine.device, torch.bfloat16)).sum())
    engine.step()
    assert engine.get_global_grad_norm() == pytest.approx((513**2 + 2**2) ** 0.5)


def ranks_must_agree():
    for recipe in (SUMMED, UNMANAGED):
        (key,) = recipe.extra_config
        with pytest.raises(ConfigError, match=f"The ranks differ.*{key}"):
            (recipe if dist.get_rank() else replace(recipe, extra_config={})).new_engine(1)


@pytest.mark.parametrize("setup", ["shm", "sim"])
def test_summed_gradients_are_those_of_the_sum_of_the_ranks_losses(setup, subtests):
    run_scenarios(subtests, partial(run_on, setup, RANKS), for_each(STAGES, sum_over_ranks))


def test_accumulation_that_the_script_manages(subtests):
    scenarios = for_each(STAGES, step_when_the_script_says) | {
        "alone": below_stage_2_only_the_step_needs_other_ranks,
        "exact": unmanaged_gradients_add_up_in_fp32,
        "differing": ranks_must_agree,
    }
    run_scenarios(subtests, partial(run_on, "gloo", RANKS), scenarios)
