import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from anyzero.config import parse_config
from anyzero.zero.plan.layout import Layout
from anyzero.zero.plan.policy import Policy
from anyzero.zero.plan.units import plan_units
from tests.support.models import Block, LanguageModel


def units_of(model, **zero):
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, **zero}
    plan = plan_units(
        model, Policy(parse_config({"zero_optimization": zero}), accumulation_steps=1)
    )
    names = {parameter: name for name, parameter in model.named_parameters()}
    units = [[names[parameter] for parameter in unit] for unit in plan.sharded]
    resident = [names[parameter] for unit in plan.resident for parameter in unit]
    assert sorted(sum(units, resident)) == sorted(names.values())
    return units, resident


def test_each_repeated_block_is_a_unit_and_tiny_neighbours_merge():
    units, _ = units_of(LanguageModel(depth=3))
    assert [unit[0] for unit in units] == [
        "embed.weight",
        *(f"blocks.{index}.norm.weight" for index in range(3)),
        "norm.weight",
    ]
    assert units[-1] == ["norm.weight", "norm.bias", "head.bias"]


def test_a_block_that_is_too_large_splits_along_its_children():
    with torch.device("meta"):
        model = nn.Sequential(*(Block(1 << 14) for _ in range(3)))
    assert ["1.up.weight", "1.up.bias"] in units_of(model)[0]


def test_small_parameters_stay_whole_within_the_budget():
    model = LanguageModel(depth=1)
    _, resident = units_of(model, stage3_param_persistence_threshold=30)
    assert resident == [name for name, p in model.named_parameters() if p.numel() < 30]
    _, resident = units_of(
        model, stage3_param_persistence_threshold=30, stage3_model_persistence_threshold=40
    )
    assert resident == ["blocks.0.norm.weight", "blocks.0.norm.bias"]


@given(st.lists(st.integers(0, 90), min_size=1, max_size=6), st.integers(1, 5))
def test_the_ranks_parts_cover_every_parameter_once(sizes, ranks):
    layout = Layout(((str(size), torch.Size([size])) for size in sizes), ranks)
    whole, covered = torch.arange(layout.size), list(layout.padding())
    for segment in layout.segments:
        rebuilt = torch.full(segment.shape, -1)
        for rank in layout.shards_of(segment):
            in_parameter, in_part = segment.overlap(layout.shard(rank))
            rebuilt[in_parameter] = whole[layout.shard(rank)][in_part]
        assert torch.equal(rebuilt, segment.view(whole))
        covered += rebuilt.tolist()
    assert sorted(covered) == whole.tolist()
