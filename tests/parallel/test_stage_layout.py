"""Where an unmodified model is cut. Planning needs no ranks and no weights."""

import pytest
import torch
from torch import nn

from anyzero.config import parse_config
from anyzero.errors import ConfigError
from anyzero.mesh.axes import MeshShape
from anyzero.parallel.pipeline.plan import plan_pipeline
from tests.parallel import staged_models as models


def plan(model, ranks, rank=0, **section):
    config = parse_config({"pipeline": {"split": True, "stages": ranks, **section}})
    return plan_pipeline(model, config, MeshShape({"pp": ranks}), rank)


def holders(model, ranks, **section):
    """The rank that holds each of the root's parts, and each block."""
    found = {}
    for rank in range(ranks):
        specs = plan(model, ranks, rank, **section).specs
        for name, parameter in model.named_parameters():
            if all(specs[parameter].ranges):
                part = name.split(".")[: 2 if name.startswith("blocks") else 1]
                found.setdefault(".".join(part), set()).add(rank)
    return {part: min(ranks) if len(ranks) == 1 else ranks for part, ranks in found.items()}


def eight_blocks(head_width):
    with torch.device("meta"):
        model = models.Plain()
        model.blocks.extend(models.Block() for _ in range(4))
        model.embed, model.head = nn.Embedding(10_000, 8), nn.Linear(8, head_width)
    return model


def blocks_on(holders, ranks):
    return [sum(holders[f"blocks.{i}"] == rank for i in range(8)) for rank in range(ranks)]


def test_modules_are_placed_in_the_order_of_their_calls():
    expected = {"embed": 0, "blocks.0": 0, "blocks.1": 0, "blocks.2": 0, "blocks.3": 1, "head": 1}
    assert holders(models.Plain(), 2) == expected


@pytest.mark.parametrize(("head_width", "counts"), [(1, [4, 4]), (124, [6, 2]), (500, [8, 0])])
def test_the_head_counts_and_the_embedding_does_not(head_width, counts):
    assert blocks_on(holders(eight_blocks(head_width), 2), 2) == counts


def test_frozen_blocks_cost_less():
    model = eight_blocks(1)
    model.blocks[:5].requires_grad_(False)
    assert blocks_on(holders(model, 2), 2) == [5, 3]


def test_a_v_gives_the_first_rank_both_ends():
    found = holders(eight_blocks(1), 2, schedule="zero_bubble_v")
    assert [found[f"blocks.{i}"] for i in range(8)] == [0, 0, 1, 1, 1, 1, 0, 0]
    assert found["embed"] == found["head"] == 0


def test_a_stage_may_begin_inside_a_block():
    found = holders(models.Plain(), 3, split=["blocks.1.outer", "head"])
    assert (found["blocks.1"], found["blocks.3"], found["head"]) == ({0, 1}, 1, 2)


def test_a_weight_that_two_stages_read_has_one_owner():
    model = models.OwnParameters()
    ties = {tied.parameter: tied[1:] for tied in plan(model, 3).tied_weights}
    assert ties[model.embed.weight] == (0, (2,))
    assert ties[model.gains] == (0, (1, 2))
    assert model.bias not in ties


@pytest.mark.parametrize(
    ("ranks", "section", "message"),
    [
        (5, {}, "5 stages, but blocks has only 4 blocks"),
        (3, {"schedule": "interleaved"}, "6 stages, but blocks has only 4 blocks"),
        (2, {"split": "pp_plan"}, "Plain has no pp_plan"),
        (2, {"split": ["block.2"]}, "Did you mean 'blocks.2'"),
        (2, {"split": ["embed"]}, "the stage before embed empty"),
        (3, {"split": ["head", "blocks.2"]}, "the stage before blocks.2 empty"),
        (2, {"split": ["blocks.1", "head"]}, "split makes 3 stages, but 2 ranks"),
        (2, {"split": "layers"}, "or a list of modules' names"),
        (2, {"shared": ["embedding"]}, "pipeline.shared names 'embedding'"),
        (2, {"schedule": "1f1b", "stages_per_rank": 2}, "needs a stages_per_rank of 1"),
        (2, {"activation_checkpoint_interval": 1}, "interval would have no effect"),
        (2, {"use_reentrant": False}, "use_reentrant would have no effect"),
        (2, {"partition": "uniform"}, "partition would have no effect"),
        (2, {"seed_layers": True}, "seed_layers would have no effect"),
        (2, {"pipe_partitioned": True}, "pipe_partitioned would have no effect"),
        (2, {"grad_partitioned": True}, "grad_partitioned would have no effect"),
        (1, {"stages": "auto"}, "needs pipeline.stages"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(ranks, section, message):
    with pytest.raises(ConfigError, match=message):
        plan(models.Plain(), ranks, **section)


def test_a_model_with_no_blocks_is_told_to_name_its_stages():
    with pytest.raises(ConfigError, match="Block has no list of two or more blocks"):
        plan(models.Block(), 2)


def test_the_old_keys_alone_cut_nothing():
    old = {"stages": 4, "partition": "best", "seed_layers": False, "pipe_partitioned": True}
    assert parse_config({"pipeline": old}).parallel_sizes == {}
    assert parse_config({"pipeline": old | {"split": "auto"}}).parallel_sizes == {"pp": 4}


@pytest.mark.parametrize("stages", ["auto", "best", -1, 0, 1, 2.5, True, None])
@pytest.mark.parametrize("interval", [0, 2, -1, False, "auto"])
def test_the_old_keys_need_no_pipeline(stages, interval):
    old = {"stages": stages, "activation_checkpoint_interval": interval, "partition": "uniform"}
    config = parse_config({"pipeline": old | {"use_reentrant": False, "seed_layers": True}})
    config.pipeline.check_without_pipeline()
    assert config.parallel_sizes == {}


@pytest.mark.parametrize(
    "new", [{"schedule": "1f1b"}, {"stages_per_rank": 2}, {"shared": ["a"]}, {"send_unused": True}]
)
def test_the_new_keys_need_one(new):
    with pytest.raises(ConfigError, match=f"pipeline.{min(new)} would have no effect"):
        parse_config({"pipeline": new}).pipeline.check_without_pipeline()
