"""The `safe_get_local` and `safe_set_local` calls, and the update of many gradients."""

import time
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from anyzero import comm, utils
from anyzero.errors import AnyzeroError, CommunicationError
from tests.support.models import tokens_for
from tests.support.parity import Recipe, adamw, weights_of
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import run_on


class Model(nn.Module):
    """It has fewer values in one parameter than there are ranks."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(37, 5), nn.Linear(5, 1)

    def forward(self, tokens):
        return self.head(self.embed(tokens)).square().mean()


RECIPE = Recipe(model=Model, optimizer=adamw, persistence=5)
CLOSE = partial(torch.testing.assert_close, check_device=False)


def own_part(whole):
    ranks, values = dist.get_world_size(), whole.detach().flatten()
    return functional.pad(values, (0, -len(values) % ranks)).view(ranks, -1)[dist.get_rank()]


def backward(engine, plain, step):
    ranks = range(dist.get_world_size())
    engine.backward(engine(tokens_for(step, 0, engine.global_rank).to(engine.device)))
    plain.zero_grad()
    (sum(plain(tokens_for(step, 0, rank)) for rank in ranks) / len(ranks)).backward()


def read_and_write_parts(stage):
    engine, plain = RECIPE.new_engine(stage), RECIPE.new_model()
    optimizer = adamw(plain)
    pairs = list(zip(engine.parameters(), plain.parameters(), strict=True))
    assert utils.safe_get_local_grad(engine.module.head.bias) is None
    for step in range(2):
        backward(engine, plain, step)
        for ours, theirs in pairs:
            CLOSE(utils.safe_get_local_grad(ours), own_part(theirs.grad))
            utils.safe_set_local_grad(ours, own_part(theirs.grad.mul_(3).add_(0.1)))
        engine.step()
        optimizer.step()
        for ours, theirs in pairs:
            state = optimizer.state[theirs]["exp_avg"]
            CLOSE(utils.safe_get_local_optimizer_state(ours, "exp_avg"), own_part(state))
            CLOSE(part := utils.safe_get_local_fp32_param(ours), own_part(theirs))
            assert stage < 3 or part.shape == ours.ds_tensor.shape
            utils.safe_set_local_optimizer_state(ours, own_part(state.neg_()), "exp_avg")
            utils.safe_set_local_fp32_param(ours, part + 0.25)  # the padding too, which is ignored
            theirs.data += 0.25
    CLOSE(weights_of(engine), dict(plain.named_parameters()))


def update_many_gradients(stage):
    engine, plain = RECIPE.new_engine(stage), RECIPE.new_model()
    model = engine.module
    utils.safe_update_full_grad_vectorized(model.parameters(), pytest.fail)  # there are none yet
    backward(engine, plain, 0)
    factors = {model.embed.weight: 2, model.head.weight: -1}
    utils.safe_update_full_grad_vectorized(factors, lambda old, p: old * factors[p])
    plain.embed.weight.grad *= 2
    plain.head.weight.grad *= -1
    engine.step()
    adamw(plain).step()
    CLOSE(weights_of(engine), dict(plain.named_parameters()))


def parts_keep_their_digits_in_fp16():
    recipe = replace(RECIPE, extra_config={"fp16": {"enabled": True, "loss_scale": 1024}})
    engine = recipe.new_engine(3)
    weight = engine.module.embed.weight
    exact = own_part(torch.full(weight.ds_shape, 1 + 2**-20))
    utils.safe_set_local_fp32_param(weight, exact)
    utils.safe_set_local_grad(weight, faint := exact.round() * 2**-30)
    CLOSE(utils.safe_get_local_fp32_param(weight), exact, rtol=0, atol=0)
    CLOSE(utils.safe_get_local_grad(weight), faint, rtol=0, atol=0)


def with_a_frozen_head():
    model = Model()
    model.head.requires_grad_(False)
    return model


def bad_calls_raise_on_every_rank_and_change_nothing():
    with pytest.raises(AnyzeroError, match="Call initialize first"):
        utils.safe_get_local_grad(Model().head.bias)
    engine = replace(RECIPE, model=with_a_frozen_head).new_engine(3)
    frozen, weight, before = engine.module.head.weight, engine.embed.weight, weights_of(engine)
    assert utils.safe_get_local_fp32_param(frozen) is None
    assert utils.safe_get_local_optimizer_state(frozen, "exp_avg") is None
    assert utils.safe_get_full_optimizer_state(frozen, "exp_avg") is None
    length = weight.ds_tensor.numel() + (dist.get_rank() == 1)
    with pytest.raises(ValueError, match=r"Rank 1's part of embed\.weight has"):
        utils.safe_set_local_fp32_param(weight, torch.zeros(length))
    with pytest.raises(CommunicationError, match=r"safe_get_local_grad\(embed\.weight\)"):
        engine.step() if dist.get_rank() else utils.safe_get_local_grad(weight)
    CLOSE(weights_of(engine), before, rtol=0, atol=0)


def call_alone():
    engine, rank = RECIPE.new_engine(3), dist.get_rank()
    weight, bias = engine.embed.weight, engine.head.bias
    with pytest.raises(CommunicationError, match=r"embed\.weight.*head\.bias.*Every rank must"):
        utils.safe_get_local_fp32_param(bias if rank else weight)
    time.sleep(1.5 * rank)  # a rank that is only late is waited for
    part = utils.safe_get_local_fp32_param(weight)
    for wait in (dist.barrier, comm.barrier):
        if rank == 0:
            with pytest.raises(CommunicationError, match=r"rank 1 waits in.*Every rank must"):
                utils.safe_set_local_fp32_param(weight, part + 1)
        wait()
    assert torch.equal(utils.safe_get_local_fp32_param(weight), part)


@pytest.mark.parametrize("setup", ["shm", "gloo"])
def test_a_call_that_the_other_ranks_do_not_make_raises_soon(setup):
    run_on(setup, 2, call_alone, timeout=25)


@pytest.mark.parametrize(("setup", "ranks"), [("shm", 3), ("sim", 2)])
def test_parts_are_those_of_the_plain_models_tensors(setup, ranks, subtests):
    scenarios = for_each([0, 2, 3], read_and_write_parts) | {
        "many at stage 1": partial(update_many_gradients, 1),
        "many at stage 3": partial(update_many_gradients, 3),
        "fp16": parts_keep_their_digits_in_fp16,
        "bad calls": bad_calls_raise_on_every_rank_and_change_nothing,
    }
    run_scenarios(subtests, partial(run_on, setup, ranks), scenarios)
