"""Copying a state dict to the host between `zero.Init` and `initialize`."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from anyzero import zero
from anyzero.errors import AnyzeroWarning
from anyzero.mesh import coordinator
from tests.support.scenarios import run_scenarios
from tests.support.setups import SETUPS, run_on


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 3))


def on_host(model):
    return {name: entry.cpu() for name, entry in model.state_dict().items()}


def every_rank_gets_the_weights():
    with zero.Init():
        model = new_model()
    torch.testing.assert_close(on_host(model), on_host(new_model()), rtol=0, atol=0)
    assert all(parameter.numel() == 0 for parameter in model.parameters())


def one_rank_alone_is_warned():
    with zero.Init():
        model = new_model()
    on_host(model)
    if dist.get_rank() == 0:
        coordinator.PATIENCE_SECONDS = 0.1
        with pytest.warns(AnyzeroWarning, match="the copy is empty"):
            assert on_host(model)["0.weight"].numel() == 0
    dist.barrier()


@pytest.mark.parametrize("setup", SETUPS)
def test_copying_gathers_if_every_rank_does_it(subtests, setup):
    scenarios = [every_rank_gets_the_weights, one_rank_alone_is_warned]
    run_scenarios(subtests, partial(run_on, setup, 2), scenarios)
