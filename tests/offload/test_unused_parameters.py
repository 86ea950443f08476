"""An offloaded step leaves alone a parameter that no rank used, though its flat is rewritten."""

from functools import partial

import torch
from torch import nn

from tests.offload.support import tiers, use_small_chunks
from tests.support import scripts
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import run_on


class Alternating(nn.Module):
    """It uses one of its branches in each step, and they share a flat."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.Linear(7, 31), nn.Linear(31, 7)) for _ in range(2)
        )
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x + (self.first if self.calls % 2 else self.second)(x).tanh()


def alternating(stage, optimizer, weights, folder):
    use_small_chunks()
    torch.manual_seed(0)
    model = nn.Sequential(*(Alternating() for _ in range(12)))
    zero = tiers(optimizer, weights, folder)
    if stage != 3:
        del zero["offload_param"]
    engine = scripts.start(model, stage, torch.optim.SGD(model.parameters(), 0.01), zero=zero)
    for step in range(2):
        engine.backward(scripts.loss_of(engine, step))
        engine.step()
    return scripts.weights(model)


def as_plain(case, folder):
    scripts.assert_as_plain(alternating, *case, folder)


def test_an_unused_parameter_keeps_its_weights(subtests, tmp_path):
    cases = [(2, "cpu", "none"), (3, "cpu", "none"), (3, "cpu", "nvme")]
    run_scenarios(subtests, partial(run_on, "sim", 2), for_each(cases, as_plain, tmp_path))
