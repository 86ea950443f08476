"""Models and recipes for the optimizers' tests."""

from functools import partial

import pytest
import torch
from torch import nn

from anyzero.zero.params.local_slice import LocalSlice
from tests.support.models import LanguageModel
from tests.support.parity import Recipe, train_reference

RANKS = {"shm": 2, "gloo": 3, "sim": 2}
"""How many each setup runs with."""


class Small(LanguageModel):
    def __init__(self):
        super().__init__(depth=2)
        self.unused = nn.Linear(5, 7)


class Exact(nn.Module):
    """Its gradients are small integers on any number of ranks, so no sign hangs on a rounding."""

    def __init__(self, shapes=((23, 9), (3, 5), (7, 30), (2, 6, 5), (8, 3, 2, 2), (11,), ())):
        super().__init__()
        self.embed = nn.Parameter(torch.randn(10, 6))
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, tokens):
        generator = torch.Generator().manual_seed(int(tokens.sum()))
        return sum(
            (p * 6 * torch.randint(-99, 99, p.shape, generator=generator).to(p.device)).sum()
            for p in (self.embed, *self.weights)
        )


def _build(optimizer_class, settings, model):
    return optimizer_class(model.parameters(), **settings)


def from_caller(optimizer_class, model=Small, clipping=0.5, **settings):
    return Recipe(model, partial(_build, optimizer_class, settings), clipping=clipping)


def from_config(name, params, optimizer_class=None, settings=None, model=Small):
    return Recipe(
        model,
        partial(_build, optimizer_class, params if settings is None else settings),
        extra_config={"optimizer": {"type": name, "params": params}},
    )


def own_state(engine):
    """A copy of this rank's optimizer state, which `==` compares."""
    return {
        (name, key): value.read().tolist() if isinstance(value, LocalSlice) else str(value)
        for name, parameter in engine.module.named_parameters()
        for key, value in engine.optimizer.state_of(parameter).items()
    }


def assert_within_fp16_rounding(recipe, runs, ranks):
    expected, expected_norms = train_reference(recipe, ranks)

    def distance(weights):
        return sum((weights[key] - expected[key]).square().sum() for key in expected).sqrt()

    for weights, norms in runs:
        assert distance(weights) < 0.01 * distance(recipe.new_model().state_dict())
        assert norms == pytest.approx(expected_norms, rel=0.01, abs=0)
