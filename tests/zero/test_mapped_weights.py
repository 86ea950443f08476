"""On one host, stage 3 reads the other ranks' shards where they lie."""

import gc
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero import comm
from anyzero.utils import safe_get_full_fp32_param, safe_get_full_grad
from tests.support.models import Block, LanguageModel, tokens_for
from tests.support.parity import Recipe, assert_matches_reference, run_steps, train, weights_of
from tests.support.ranks import SHARED_MEMORY, run_ranks
from tests.support.scenarios import run_scenarios

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")


def mappings():
    return Path("/proc/self/maps").read_text().count("anyzero.weights")


def halve(weight):
    weight.data.mul_(0.5)


class HalvingBlock(Block):
    """Its write is of a kind that neither torch nor a search of its code can see."""

    def forward(self, x):
        halve(self.up.weight)
        return super().forward(x)


HALVING = Recipe(model=lambda: LanguageModel(block=HalvingBlock))


def dawdle(*_):
    time.sleep(0.02 * dist.get_rank())


def nothing_is_gathered_or_left_behind():
    engine = Recipe().new_engine(3)
    comm.configure(enabled=True)
    run_steps(engine, [0])
    comm.configure(enabled=False)
    assert not any("gather" in name for name in comm.log_summary(return_dict=True)["summary"])
    assert mappings()
    del engine
    gc.collect()
    assert not mappings()


def an_edit_counts_once_however_far_apart_the_ranks_are():
    for bf16 in (False, True):
        recipe = replace(HALVING, bf16=bf16)
        expected, engine = recipe.new_engine(0), recipe.new_engine(3)
        for block in engine.blocks:
            block.register_forward_pre_hook(dawdle)
        before = safe_get_full_fp32_param(engine.blocks[2].up.weight)
        losses = [model(tokens_for(0, 0, 0)) for model in (engine, expected)]
        assert torch.equal(*losses)
        after = safe_get_full_fp32_param(engine.blocks[2].up.weight)
        torch.testing.assert_close(after, before / 2, rtol=1e-2 * bf16, atol=0)
        if not bf16:  # in which stage 0 would lose such a write
            run_steps(engine, range(2))
            run_steps(expected, range(2))
            torch.testing.assert_close(weights_of(engine), weights_of(expected))


def new_values_show_through_an_edit():
    engine, reference = HALVING.new_engine(3), HALVING.new_model(seed=7)
    tokens = tokens_for(0, 0, 0)
    with torch.no_grad():
        engine(tokens)
        with anyzero.zero.GatheredParameters(engine.parameters(), modifier_rank=1):
            engine.module.load_state_dict(reference.state_dict())
        torch.testing.assert_close(engine(tokens), reference(tokens))


class Averaging(torch.nn.Linear):
    """It keeps an average of its inputs in a frozen parameter, as a codebook does."""

    def __init__(self):
        super().__init__(32, 32)
        self.average = torch.nn.Parameter(torch.zeros(32, 32), requires_grad=False)

    def forward(self, x):
        with torch.no_grad():
            self.average.lerp_(x, 0.5)
        return super().forward(x) + self.average.mean()


def ranks_agree_on_a_frozen_weight_after_a_step():
    model = torch.nn.Sequential(*(Averaging() for _ in range(3)))
    engine = anyzero.initialize(model=model, optimizer=rmsprop(model), config=Recipe().config(3))[0]
    engine.backward(engine(torch.full((32, 32), 1.0 + dist.get_rank())).mean())
    engine.step()
    outputs = [None, None]
    dist.all_gather_object(outputs, engine(torch.ones(32, 32)).tolist())
    assert outputs[0] == outputs[1]


class LazyGradients(torch.nn.Module):
    """Autograd gives `signed` zeros that have no memory, and `imaginary` a pending negative."""

    def __init__(self):
        super().__init__()
        for name in ("signed", "real", "imaginary"):
            self.register_parameter(name, torch.nn.Parameter(torch.tensor([2.0])))

    def forward(self):
        product = torch.complex(self.real, self.imaginary).conj() * torch.tensor([1 + 3j])
        return (product.real * self.signed.sgn()).sum()


def gradients_that_do_not_lie_in_memory_are_read_properly():
    (reference := LazyGradients())().backward()
    for stage in (1, 2, 3):
        model, config = LazyGradients(), Recipe().config(stage)
        engine = anyzero.initialize(model=model, optimizer=rmsprop(model), config=config)[0]
        engine.backward(engine())
        gradients = [safe_get_full_grad(parameter).item() for parameter in model.parameters()]
        assert gradients == [parameter.grad.item() for parameter in reference.parameters()]


def train_in_lockstep_with_a_slow_step():
    """A rank must not start its next forward while another is still writing its shard."""
    recipe = Recipe(optimizer=rmsprop, extra_config={"ranks_may_diverge": False})
    engine = recipe.new_engine(3)
    engine.optimizer.optimizer.register_step_pre_hook(lambda *_: time.sleep(0.2 * dist.get_rank()))
    norms = run_steps(engine, range(recipe.steps))
    return weights_of(engine), norms


def share_weight(module, *_):
    module.weight.share_memory_()


def train_with_a_weight_that_forward_moves():
    """Sending a tensor to another process does this, and so takes its storage off the mapping."""
    engine = (recipe := Recipe(optimizer=rmsprop)).new_engine(3)
    engine.blocks[2].up.register_forward_hook(share_weight)
    norms = run_steps(engine, range(recipe.steps))
    return weights_of(engine), norms


def rmsprop(model):
    return torch.optim.RMSprop(model.parameters(), eps=1e-2)


def train_with_room_for_only_some_flats():
    outcomes = [None] * 3 + [OSError("no space") if dist.get_rank() else None] * 99
    with mock.patch("os.posix_fallocate", side_effect=outcomes):
        return train(Recipe(optimizer=rmsprop), 3)


def test_mapped_weights(subtests):
    scenarios = [
        nothing_is_gathered_or_left_behind,
        an_edit_counts_once_however_far_apart_the_ranks_are,
        new_values_show_through_an_edit,
        ranks_agree_on_a_frozen_weight_after_a_step,
        gradients_that_do_not_lie_in_memory_are_read_properly,
    ]
    run_scenarios(subtests, partial(run_ranks, 2), scenarios, env=SHARED_MEMORY)


def test_training_on_mapped_weights(subtests):
    def check(_, runs):
        assert_matches_reference(Recipe(optimizer=rmsprop), [[run] for run in runs])

    scenarios = [
        train_in_lockstep_with_a_slow_step,
        train_with_room_for_only_some_flats,
        train_with_a_weight_that_forward_moves,
    ]
    run_scenarios(subtests, partial(run_ranks, 2), scenarios, check, env=SHARED_MEMORY)
