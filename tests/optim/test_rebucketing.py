"""Per-rank optimizer state dicts load although a large model's buckets have changed."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from anyzero.errors import CheckpointError
from anyzero.zero.plan import units
from tests.support.parity import Recipe, adamw, assert_matches_reference, run_steps, weights_of
from tests.support.setups import run_on


def rmsprop(model):
    return torch.optim.RMSprop(model.parameters(), lr=1e-3, eps=1e-2)


def resume_with_larger_buckets(recipe):
    units.SMALL_BUCKET, units.FEWEST_LARGE_BUCKETS = 100, 4  # so that the small model is large
    section = {"zero_optimization": {"stage": 2, "reduce_bucket_size": 100}}
    before = replace(recipe, extra_config=section).new_engine(2)
    norms = run_steps(before, range(2))
    saved = copy.deepcopy(before.optimizer.state_dict())

    after = recipe.new_engine(2)
    after.load_module_state_dict({"module": before.module.state_dict()})
    assert after.optimizer.state_dict()["layout"] != saved["layout"]
    dist.broadcast_object_list(rank_zeros := [saved])
    with pytest.raises(CheckpointError, match="do not make up"):
        after.optimizer.load_state_dict(rank_zeros[0])
    after.optimizer.load_state_dict(saved)
    norms += run_steps(after, [2])
    return [(weights_of(after), norms)]


@pytest.mark.parametrize(("setup", "optimizer"), [("shm", adamw), ("sim", rmsprop)])
def test_state_from_smaller_buckets_is_redistributed(setup, optimizer):
    recipe = Recipe(optimizer=optimizer)
    assert_matches_reference(recipe, run_on(setup, 3, resume_with_larger_buckets, recipe))
