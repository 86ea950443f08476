"""A model that is split by hand, and described only by ParamSpec, trains as in plain PyTorch."""

import warnings
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import anyzero
from anyzero import utils
from anyzero.errors import AnyzeroWarning, ConfigError
from anyzero.mesh import ParamSpec
from anyzero.zero import GatheredParameters
from tests.mesh.split_model import HIDDEN, LENGTH, WIDTH, Model, batch, split_by_hand
from tests.support.parity import (
    Recipe,
    adamw,
    assert_matches_reference,
    train_reference,
    weights_of,
)
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import run_on

PLAIN = Recipe(model=Model, optimizer=adamw, batch=batch, clipping=0.3)
RECIPES = {
    "adamw": (PLAIN, [0, 1, 2, 3]),
    "sgd, accumulating": (Recipe(model=Model, batch=batch, accumulation=2, persistence=20), [1, 3]),
    "bf16": (replace(PLAIN, bf16=True), [3]),
    "no fused op": (
        replace(PLAIN, optimizer=lambda m: torch.optim.RMSprop(m.parameters(), eps=0.1)),
        [1],
    ),
}


@cache
def two_by_two():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def split_engine(recipe, stage, config=None):
    mesh = two_by_two()
    # Only the first data rank starts from the reference's weights.
    model = recipe.new_model(seed=mesh.get_local_rank("dp"))
    specs = split_by_hand(model.layers[0], mesh.get_group("tp"))
    config = recipe.config(stage) | (config or {})
    return anyzero.initialize(
        model=model, optimizer=recipe.optimizer(model), config=config, mesh=mesh, param_specs=specs
    )[0]


def train(engine, recipe, cut=slice(None), after_backward=lambda: None):
    norms = []
    for step in range(recipe.steps):
        for micro_step in range(recipe.accumulation):
            tokens = batch(step, micro_step, engine.dp_rank)[:, cut]
            engine.backward(engine(tokens.to(engine.device)))
            after_backward()
            engine.step()
        norms.append(engine.get_global_grad_norm())
    return weights_of(engine), norms


def assert_right(recipe, on_each_rank, data_ranks=2):
    """Every rank has the same result, and it is that of so many ranks with different data."""
    for other in on_each_rank[1:]:
        assert_matches_reference(recipe, [on_each_rank[0], *[other] * (data_ranks - 1)])


def train_split(name):
    recipe, stages = RECIPES[name]
    return [train(split_engine(recipe, stage), recipe) for stage in stages]


@pytest.mark.parametrize(
    ("setup", "names"), [("shm", list(RECIPES)), ("gloo", ["adamw"]), ("sim", ["adamw"])]
)
def test_a_layer_split_over_a_two_by_two_mesh_gives_plain_norms_and_weights(subtests, setup, names):
    def check(name, results):
        assert_right(RECIPES[name][0], results)

    launch = partial(run_on, setup, 4)
    run_scenarios(subtests, launch, for_each(names, train_split), check, timeout=400)


def full_values_are_the_unsplit_models():
    engine, reference = split_engine(PLAIN, 3), PLAIN.new_model()
    assert (engine.dp_rank, engine.dp_world_size) == (dist.get_rank() // 2, 2)
    assert (engine.world_size, engine.train_batch_size()) == (4, 2 * 3)
    ours, theirs = engine.layers[0].down.weight, reference.layers[0].down.weight
    engine.backward(engine(batch(0, 0, engine.dp_rank)))
    (sum(reference(batch(0, 0, rank)) for rank in range(2)) / 2).backward()
    torch.testing.assert_close(utils.safe_get_full_grad(ours), theirs.grad)
    values = torch.arange(WIDTH * HIDDEN * 1.0).view(WIDTH, HIDDEN)
    utils.safe_set_full_grad(ours, values)
    assert torch.equal(utils.safe_get_full_grad(ours), values)
    engine.step()
    utils.safe_set_full_optimizer_state(ours, values, "exp_avg")
    assert torch.equal(utils.safe_get_full_optimizer_state(ours, "exp_avg"), values)
    utils.safe_set_full_fp32_param(ours, values)
    with GatheredParameters(ours, modifier_rank=2):
        assert torch.equal(ours, values)
        ours.data += dist.get_rank()
    values += 2
    assert torch.equal(utils.safe_get_full_fp32_param(ours), values)
    box = values.tensor_split([30], dim=1)[dist.get_rank() % 2]
    part = utils.safe_get_local_fp32_param(ours)
    assert torch.equal(part, box.reshape(2, -1)[engine.dp_rank])
    utils.safe_set_local_fp32_param(ours, -part)
    assert torch.equal(utils.safe_get_full_fp32_param(ours), -values)


def a_box_that_had_no_gradient_reads_as_zeros():
    engine = split_engine(PLAIN, 1)
    engine.backward(engine(batch(0, 0, engine.dp_rank)))
    engine.step()
    weight, is_first_box = engine.layers[0].down.weight, dist.get_rank() % 2 == 0
    engine.backward(engine.head.bias.sum() + (weight.sum() if is_first_box else 0))
    first, second = utils.safe_get_full_grad(weight).tensor_split([30], dim=1)
    assert (first == 1).all() and not second.any()


def the_saved_weights_load_into_the_unsplit_model(folder):
    engine = split_engine(PLAIN, 1, {"broadcast_buffers": True})
    train(engine, PLAIN)
    engine.save_16bit_model(folder)
    loaded = PLAIN.new_model(seed=9)
    loaded.load_state_dict(torch.load(folder / "pytorch_model.bin"))
    expected = train_reference(PLAIN, 2)[0] | dict(PLAIN.new_model().named_buffers())
    torch.testing.assert_close(dict(loaded.state_dict()), expected)


def an_overflow_on_one_rank_stops_every_rank():
    # Rank 3's copy of the head is not the one that counts in the norm.
    for stage in (1, 3):
        engine = split_engine(PLAIN, stage)
        before = weights_of(engine)
        with GatheredParameters(engine.head.bias):
            engine.head.bias.register_hook(lambda g: g * torch.inf if dist.get_rank() == 3 else g)
        engine.backward(engine(batch(0, 0, engine.dp_rank)))
        engine.step()
        assert engine.skipped_steps == 1
        torch.testing.assert_close(weights_of(engine), before, rtol=0, atol=0)


def the_loader_gives_the_ranks_of_a_layer_the_same_samples():
    model, mesh = PLAIN.new_model(), two_by_two()
    specs = split_by_hand(model.layers[0], mesh.get_group("tp"))
    loader = anyzero.initialize(
        model=model, config=PLAIN.config(1), mesh=mesh, param_specs=specs, training_data=range(12)
    )[2]
    everyone = [None] * 4
    dist.all_gather_object(everyone, torch.cat(list(loader)).tolist())
    assert everyone[0] == everyone[1] and everyone[2] == everyone[3]
    assert sorted(everyone[0] + everyone[2]) == list(range(12))


def reduce_after_each_micro_batch():
    """At stage 1, reading a gradient reduces it in place, and later ones are added to that."""
    recipe = RECIPES["sgd, accumulating"][0]
    engine = split_engine(recipe, 1)
    read = partial(utils.safe_get_full_grad, engine.layers[0].gain)
    assert_matches_reference(recipe, [[train(engine, recipe, after_backward=read)]] * 2)


def warnings_of(mistake):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AnyzeroWarning)
        model, mesh = PLAIN.new_model(), two_by_two()
        specs = split_by_hand(model.layers[0], mesh.get_group("tp"))
        if mistake == "no sum_over":
            del specs[model.layers[0].gain]
        if mistake == "no spec":
            model.register_buffer("half_of_one", torch.arange(8).chunk(2)[dist.get_rank() % 2])
        arguments = {"config": PLAIN.config(3), "mesh": mesh, "param_specs": specs}
        engine = anyzero.initialize(model=model, optimizer=adamw(model), **arguments)[0]
        for step in range(2):
            rank = engine.global_rank if mistake == "samples by rank" else engine.dp_rank
            engine.backward(engine(batch(step, 0, rank)))
            engine.step()
    with pytest.raises(ConfigError, match="is split in an earlier engine"):
        anyzero.initialize(model=model, config=PLAIN.config(3))
    return [str(warning.message) for warning in caught if "along tp" in str(warning.message)]


def likely_mistakes_are_pointed_out():
    expected = {
        "none": [],
        "samples by rank": ["drifting apart"],
        "no sum_over": ["drifting apart"],
        "no spec": ["half_of_one differs"],
    }
    for mistake, parts in expected.items():
        said = warnings_of(mistake)
        if dist.get_rank() == 0:
            assert len(said) == len(parts) and all(map(str.__contains__, said, parts)), mistake


def test_the_rest_of_the_engine_knows_of_the_split(subtests, tmp_path):
    scenarios = [
        full_values_are_the_unsplit_models,
        a_box_that_had_no_gradient_reads_as_zeros,
        partial(the_saved_weights_load_into_the_unsplit_model, tmp_path),
        an_overflow_on_one_rank_stops_every_rank,
        the_loader_gives_the_ranks_of_a_layer_the_same_samples,
        reduce_after_each_micro_batch,
        likely_mistakes_are_pointed_out,
    ]
    run_scenarios(subtests, partial(run_on, "shm", 4), scenarios, timeout=400)


class RowForEachDataRank(Model):
    """As an expert is, each row of the table is used by one data rank and kept by no other."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(2, WIDTH))

    def forward(self, tagged):
        tokens, row = tagged
        return super().forward(tokens) * self.table[row].square().mean()


EXPERTS = replace(PLAIN, model=RowForEachDataRank, batch=lambda *at: (batch(*at), at[2]))


def own_half():
    part = dist.get_rank() % 2
    return slice(part * LENGTH // 2, (part + 1) * LENGTH // 2)


def train_on_halves(stage, group_size):
    model, config = PLAIN.new_model(seed=dist.get_rank()), PLAIN.config(stage)
    config["zero_optimization"]["zero_hpz_partition_size"] = group_size
    mesh = {"dp": 2, "sp": 2}
    engine = anyzero.initialize(model=model, optimizer=adamw(model), config=config, mesh=mesh)[0]
    return [train(engine, PLAIN, own_half())]


def train_experts(stage):
    model, row = EXPERTS.new_model(), dist.get_rank() // 2
    model.table = nn.Parameter(model.table[row : row + 1].clone())
    spec = ParamSpec(split_over=["dp"], shape=[2, WIDTH], offsets=[row, 0])
    engine = anyzero.initialize(
        model=model,
        optimizer=adamw(model),
        config=EXPERTS.config(stage),
        mesh={"dp": 2, "sp": 2},
        param_specs={model.table: spec},
    )[0]
    norms = []
    for step in range(EXPERTS.steps):
        engine.backward(engine((batch(step, 0, row)[:, own_half()], 0)))
        engine.step()
        norms.append(engine.get_global_grad_norm())
    return [(weights_of(engine), norms)]


def test_sequences_and_parameters_split_over_the_data_ranks(subtests):
    def check(name, results):
        assert_right(EXPERTS if "experts" in name else PLAIN, results)

    scenarios = {
        "halves, stage 1": partial(train_on_halves, 1, 4),
        "halves, stage 3": partial(train_on_halves, 3, 4),
        "halves, in groups": partial(train_on_halves, 3, 2),
        "experts, stage 1": partial(train_experts, 1),
        "experts, stage 3": partial(train_experts, 3),
    }
    run_scenarios(subtests, partial(run_on, "shm", 4), scenarios, check, timeout=400)
