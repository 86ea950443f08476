"""The size of a bucket of gradients: the config's or the backend's, within a share of the model."""

import pytest
import torch
from torch import nn

from anyzero.config import parse_config
from anyzero.zero.plan.policy import Policy
from anyzero.zero.plan.units import plan_units

LAYER = 1 << 20


def layers_in_a_bucket(layers, asked=None, backends=4 * LAYER, **config):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(layers)))
    config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": asked}
    policy = Policy(parse_config(config), accumulation_steps=1, default_bucket_size=backends)
    return max(map(len, plan_units(model, policy).resident))


@pytest.mark.parametrize("asked", [None, "auto"])
def test_the_default_is_the_backends(asked):
    assert layers_in_a_bucket(1024, asked) == 4
    assert layers_in_a_bucket(1024, asked, backends=8 * LAYER) == 8


@pytest.mark.parametrize("layers", [2, 12])
def test_a_size_in_the_config_wins(layers):
    assert layers_in_a_bucket(1024, layers * LAYER, backends=8 * LAYER) == layers


def test_a_huge_size_is_kept_to_a_share_of_the_models_bytes():
    assert layers_in_a_bucket(32, 5e8) == 2
    assert layers_in_a_bucket(1024, 5e8) == 16
    widened = {"bf16": {"enabled": True}, "communication_data_type": "fp32"}
    assert layers_in_a_bucket(1024, 5e8, **widened) == 8
