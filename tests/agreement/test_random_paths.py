"""Ranks that mostly agree, and now and then stray at random, train to the reference's weights."""

import random
import time
from dataclasses import replace
from functools import partial

import pytest
import torch.distributed as dist

from tests.support.parity import Recipe, adamw, assert_matches_reference, train
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import run_on
from tests.zero.test_divergence import CountsRanks, Diverging, tagged


class Wandering(Diverging):
    """Its path follows from its seed and the batch's tag, so the reference takes the same."""

    def __init__(self, seed):
        super().__init__()
        self.seed = seed

    def path(self):
        shared = random.Random(f"{self.seed} {self.step}")
        own = random.Random(f"{self.seed} {self.step} {self.rank}")
        path = [*self.blocks]
        for chance, source in [(0.15, shared), (0.25, own)]:
            if source.random() < chance:
                path.pop(source.randrange(len(path)))
            if source.random() < chance:
                module = source.choice([*self.experts, *self.blocks])
                path.insert(source.randrange(len(path) + 1), module)
        if self.seed % 3 == 0 or (self.seed % 3 == 1 and shared.random() < 0.3):
            place = own.randrange(len(path) + 1) if own.random() < 0.3 else 2
            path.insert(place, CountsRanks.apply)
        if own.random() < 0.15:
            path.insert(own.randrange(len(path) + 1), dawdle)
        return path


def dawdle(x):
    if dist.is_initialized():
        time.sleep(0.3)
    return x


def case_of(seed):
    choose = random.Random(seed).choice
    recipe = Recipe(
        model=partial(Wandering, seed),
        optimizer=adamw,
        batch=tagged,
        clipping=0.5,
        steps=5,
        accumulation=choose([1, 1, 2]),
        persistence=choose([0, 30]),
    )
    stage = choose([0, 1, 2, 3, 3, 3])
    keys = choose(
        [
            {},
            {"keep_gathered_bytes": 15_000, "stage3_prefetch_bucket_size": 1e9},
            {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}},
        ]
    )
    section = recipe.config(stage)["zero_optimization"] | (keys if stage == 3 else {})
    if stage == 2 and "offload_optimizer" in keys:
        section["offload_optimizer"] = keys["offload_optimizer"]
    return replace(recipe, extra_config={"zero_optimization": section}), stage


def train_case(seed):
    return [train(*case_of(seed))]


@pytest.mark.parametrize(
    ("setup", "ranks", "seeds"),
    [
        ("gloo", 3, range(3)),
        pytest.param("gloo", 3, range(3, 25), marks=pytest.mark.sweep),
        pytest.param("sim", 2, range(25, 45), marks=pytest.mark.sweep),
        pytest.param("shm", 3, range(45, 60), marks=pytest.mark.sweep),
    ],
)
def test_random_paths_match_the_reference(setup, ranks, seeds, subtests):
    def check(seed, on_each_rank):
        assert_matches_reference(case_of(seed)[0], on_each_rank)

    launch = partial(run_on, setup, ranks)
    run_scenarios(subtests, launch, for_each(seeds, train_case), check, timeout=30 * len(seeds))
