"""Seeded random models match the reference, within the bound on gathered bytes."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.gathered import assert_right, plainly, through_the_engine, train_gauged
from tests.support.models import LanguageModel, tokens_for
from tests.support.parity import Recipe
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import run_on

WIDTH = 19


class RandomBlock(nn.Module):
    def __init__(self, width, choose):
        super().__init__()
        hidden = choose.choice([23, 31, 39])
        self.norm, self.mix = nn.LayerNorm(width), nn.Linear(width, width, choose.random() < 0.5)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.is_residual = choose.random() < 0.7

    def forward(self, x):
        y = self.mix(self.down(F.gelu(self.up(self.norm(x)))))
        return x + y if self.is_residual else (x + y).tanh()


class RandomModel(LanguageModel):
    def __init__(self, seed):
        choose = random.Random(seed)
        super().__init__(WIDTH, choose.randint(10, 13), partial(RandomBlock, choose=choose))
        self.seed, blocks = seed, list(self.blocks)
        if choose.random() < 0.5:
            self.gain = nn.Parameter(torch.rand(WIDTH) + 0.5)
        for _ in range(choose.randint(0, 2)):
            first, second = choose.sample(blocks, 2)
            second.mix.weight = first.mix.weight
        for module in self.blocks.modules():
            if module is not self.blocks and choose.random() < 0.15:
                module.requires_grad_(False)
        self.outsiders = [block.mix.weight for block in choose.sample(blocks, choose.randint(0, 1))]
        blocks += choose.sample(blocks, choose.randint(0, 3))  # called twice
        choose.shuffle(blocks)
        self.stretches = []
        while blocks:
            run = [blocks.pop() for _ in range(min(len(blocks), choose.randint(1, 2)))]
            reentrant, chance = choose.choice([None, None, True, False]), choose.choice([1, 1, 0.5])
            self.stretches.append((run, reentrant, chance))
        self.regions = [run for run, reentrant, _ in self.stretches if reentrant is not None]

    def forward(self, tokens):
        self.whose = tokens[:, -1].tolist()
        return super().forward(tokens[:, :-1])

    def body(self, x):
        branch = random.Random(f"{self.seed} {self.whose}")
        for run, reentrant, chance in self.stretches:
            if branch.random() < chance:
                stretch = nn.Sequential(*run)
                x = (
                    stretch(x)
                    if reentrant is None
                    else checkpoint(stretch, x, use_reentrant=reentrant)
                )
        for weight in self.outsiders:
            if branch.random() < 0.7:
                x = x + F.linear(x, weight)
        return x * getattr(self, "gain", 1)


def random_optimizer(seed, model):
    choose = random.Random(seed)
    groups = [
        {"params": [], "lr": choose.choice([0.003, 0.01]), "weight_decay": choose.choice([0, 0.1])}
        for _ in range(choose.randint(1, 3))
    ]
    for parameter in model.parameters():
        choose.choice(groups)["params"].append(parameter)
    if choose.random() < 0.5:
        return torch.optim.SGD(groups, momentum=0.9)
    return torch.optim.AdamW(groups, eps=1e-2)


def tagged(step, micro_step, rank):
    """The last column says whose batch it is, so that the reference takes the same branches."""
    tag = torch.tensor([[rank], [step], [micro_step]])
    return torch.cat([tokens_for(step, micro_step, rank), tag], dim=1)


def case(seed):
    choose = random.Random(-seed)
    recipe = Recipe(
        model=partial(RandomModel, seed),
        optimizer=partial(random_optimizer, seed),
        accumulation=choose.randint(1, 2),
        clipping=choose.choice([0, 0.5]),
        persistence=choose.choice([0, 30]),
        batch=tagged,
    )
    return recipe, [choose.randrange(3), 3], choose.choice([through_the_engine, plainly])


def train_seed(seed):
    recipe, stages, backward = case(seed)
    return [train_gauged(recipe.new_engine(stage), recipe, backward) for stage in stages]


@pytest.mark.parametrize(
    ("setup", "ranks", "seeds"),
    [("shm", 3, range(6)), ("gloo", 2, range(6, 14)), ("sim", 2, range(14, 18))],
)
def test_random_models_match_the_reference(setup, ranks, seeds, subtests):
    def check(seed, runs):
        assert_right(f"seed {seed}", case(seed)[0], runs)

    scenarios = for_each(seeds, train_seed)
    run_scenarios(subtests, partial(run_on, setup, ranks), scenarios, check, timeout=600)
