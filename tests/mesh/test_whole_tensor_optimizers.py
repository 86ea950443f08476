"""Optimizers that need whole tensors see the unsplit ones of a split model."""

from functools import partial

import pytest
import torch

from anyzero.optim.classes import Lamb, Muon
from tests.mesh.split_model import Model, batch
from tests.mesh.test_param_specs import assert_right, split_engine, train
from tests.support.parity import Recipe
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import run_on


def muon(model):
    matrices = [p for p in model.layers.parameters() if p.dim() == 2]
    rest = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
    return Muon(
        [
            {"params": matrices, "use_muon": True, "weight_decay": 0.1},
            {"params": rest, "use_muon": False, "eps": 1e-2},
        ]
    )


OPTIMIZERS = {
    "muon": muon,
    "lamb": lambda model: Lamb(model.parameters(), lr=0.02, eps=1e-2, weight_decay=0.1),
    "adafactor": lambda model: torch.optim.Adafactor(model.parameters(), lr=0.05),
}
OFFLOADED = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}


def recipe_for(setup, name):
    is_16_bit = (setup, name) == ("sim", "muon")  # on a device, it orthogonalises in fp16
    return Recipe(Model, OPTIMIZERS[name], bf16=is_16_bit, batch=batch, clipping=0.3)


def train_split(setup, name):
    recipe = recipe_for(setup, name)
    runs = {"shm": [(0, {}), (1, {}), (3, {})], "gloo": [(3, {})], "sim": [(2, OFFLOADED)]}[setup]
    return [train(split_engine(recipe, stage, config), recipe) for stage, config in runs]


@pytest.mark.parametrize("setup", ["shm", "gloo", "sim"])
def test_each_matches_plain_pytorch_on_a_two_by_two_mesh(subtests, setup):
    def check(name, results):
        assert_right(recipe_for(setup, name), results)

    scenarios = for_each(OPTIMIZERS, partial(train_split, setup))
    run_scenarios(subtests, partial(run_on, setup, 4), scenarios, check, timeout=400)
