"""Every stage trains to the weights and gradient norms of plain PyTorch in one process."""

import pytest

from tests.support.parity import Recipe, adamw, assert_matches_reference, sgd, train_each
from tests.support.ranks import TRANSPORTS, run_ranks

STAGES = [0, 1, 2, 3]
RECIPES = {
    "sgd": Recipe(optimizer=sgd),
    "sgd-accumulating-clipped": Recipe(optimizer=sgd, accumulation=3, clipping=0.3),
    "adamw-clipped-small-resident": Recipe(optimizer=adamw, clipping=0.3, persistence=100),
    "bf16-sgd-accumulating": Recipe(optimizer=sgd, bf16=True, accumulation=2, persistence=100),
    "bf16-adamw-clipped": Recipe(optimizer=adamw, bf16=True, clipping=0.3),
}


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_every_stage_matches_the_reference(recipe, ranks, transport):
    results = run_ranks(ranks, train_each, recipe, STAGES, env=TRANSPORTS[transport])
    assert_matches_reference(recipe, results)


def test_the_comparison_notices_a_wrongly_scaled_gradient():
    results = run_ranks(2, train_each, Recipe(clipping=0.301), [3])
    with pytest.raises(AssertionError, match="is off by"):
        assert_matches_reference(Recipe(clipping=0.3), results)
