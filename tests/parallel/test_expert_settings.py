"""What `expert_parallel` accepts and refuses, and what the monitors say of the experts."""

import csv
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyzero
from anyzero.config import parse_config
from anyzero.errors import AnyzeroError, AnyzeroWarning, ConfigError
from tests.parallel.experts.models import Model, job, section, to_one_expert
from tests.parallel.support import assert_matches, run_steps, tokens_for, train
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on


@pytest.mark.parametrize(
    ("keys", "size"),
    [
        ({"autoep_size": 4}, 4),
        ({"enabled": True, "autoep_size": 2, "preset_model": "mixtral", "top_k": "auto"}, 2),
        ({"enabled": True, "autoep_size": 2, "route_scale": 1.0, "expert_w3": None}, 2),
        ({"enabled": False, "autoep_size": 2, "top_k": 1}, 1),
        ({"enabled": True}, 1),
    ],
)
def test_harmless_keys_are_accepted(keys, size, recwarn):
    assert parse_config({"expert_parallel": keys}).expert_parallel.size == size
    assert not recwarn


@pytest.mark.parametrize(
    "keys",
    [
        {"top_k": 1},
        {"route_norm": False},
        {"route_scale": 2.5},
        {"load_balance_coeff": 0.01},
        {"expert_activation": "gelu"},
        {"moe_layer_pattern": "layers.(0"},
    ],
)
def test_keys_that_would_change_the_model_are_refused(keys):
    with pytest.raises(ConfigError, match=f"expert_parallel.{next(iter(keys))}"):
        parse_config(section(2, **keys))


def test_deepep_is_warned_of():
    with pytest.warns(AnyzeroWarning, match="DeepEP"):
        parse_config(section(2, comm_backend="deepep"))


def refuse(model, message, **keys):
    before = {name: p.clone() for name, p in model.named_parameters()}
    with pytest.raises(ConfigError, match=message):
        anyzero.initialize(model=model, config={"train_batch_size": 2} | section(2, **keys))
    assert all(torch.equal(p, before[name]) for name, p in model.named_parameters())


def refuse_bad_models():
    advice = r'no ep_plan.*"moe_layer_pattern": "layers.\[0-9\]\+.mlp", "expert_pattern": "experts"'
    refuse(Model("listed"), advice)
    refuse(Model("listed"), "no module has the names", moe_layer_pattern="blocks.*")
    refuse(Model("listed"), r"layers\.0\.mlp\.router .* not stacked", expert_pattern="router")
    tied = Model("listed")
    tied.layers[1].mlp.experts[2][0].weight = tied.layers[1].mlp.shared_experts[0].weight
    refuse(tied, r"layers\.1\.mlp\.experts .* expert 2 shares its 0", expert_pattern="experts")


def refuse_bad_calls():
    mixture = job("listed", 2).new_engine().module.layers[0].mlp
    with pytest.raises(AnyzeroError, match=r"Expert 1 of layers\.0\.mlp\.experts .* outside"):
        mixture.experts[1](torch.randn(2, 8))
    mixture.experts[0].append(nn.Linear(8, 8))
    with pytest.raises(AnyzeroError, match="after they were divided"):
        mixture(torch.randn(2, 8), torch.arange(2))
    experts = job("stacked", 2).new_engine().module.layers[0].mlp.experts
    tokens = torch.randn(2, 8, dtype=(torch.float32, torch.float64)[dist.get_rank()])
    with pytest.raises(AnyzeroError, match="different tokens"):
        experts(tokens, torch.zeros(2, 1, dtype=torch.int64), torch.ones(2, 1))
    for number in -1, 5:  # on one rank, and yet both are told
        choices = torch.tensor([[0], [number * dist.get_rank()]])
        with pytest.raises(AnyzeroError, match=r"layers\.0\.mlp\.experts has 4 experts, but"):
            experts(tokens.float(), choices, torch.ones(2, 1))
    for change in (lambda x, y: y + x), (lambda x, y: y.tanh()):
        model = Model("stacked")
        experts = model.layers[1].mlp.experts
        experts.forward = lambda x, *routes, f=experts.forward, g=change: g(x, 9 * f(x, *routes))
        config = {"train_batch_size": 2} | section(2, expert_pattern="experts")
        with pytest.raises(AnyzeroError, match=r"layers\.1\.mlp\.experts .* weighted sum"):
            anyzero.initialize(model=model, config=config)[0](tokens_for(0, 0, 0))


def refuse_experts_that_started_at_zero():
    model, tokens = Model("stacked"), tokens_for(0, 0, 0)
    experts = model.layers[1].mlp.experts
    experts.forward = lambda x, chosen, weights, f=experts.forward: f(x, chosen, weights / weights)
    nn.init.zeros_(experts.down)
    config = {"train_batch_size": 2} | section(2, expert_pattern="experts")
    engine = anyzero.initialize(model=model, config=config)[0]
    engine(tokens)
    nn.init.normal_(experts.down)
    with pytest.raises(AnyzeroError, match="weighted sum"):
        engine(tokens)


def monitor_loads(folder, kind):
    monitor = {"csv_monitor": {"enabled": True, "output_path": str(folder), "job_name": kind}}
    each = job(kind, 2, monitor, {"choose": to_one_expert, "reentrant": False})
    engine = each.new_engine()
    run_steps(each, engine, range(1))
    for layer in engine.module.layers:
        layer.mlp.choose = lambda scores, tokens: torch.arange(len(tokens)).unsqueeze(1) % 4
    engine.eval()(tokens_for(0, 0, 0)[:, :1])
    if kind == "stacked":
        dropped = torch.full((20, 1), 4)  # one past the last expert
        experts = engine.train().module.layers[1].mlp.experts
        assert not experts(torch.randn(20, 8), dropped, torch.ones(20, 1)).any()
    run_steps(each, engine.train(), range(1))
    engine.destroy()


def figures(folder, name):
    with (folder / f"Train_Samples_expert_{name}.mlp.experts.csv").open() as file:
        return [float(value) for _, value in list(csv.reader(file))[1:]]


def test_on_two_ranks(subtests, tmp_path):
    jobs = {kind: job(kind, 2, stage=3) for kind in ("stacked", "listed")}
    scenarios = {kind: partial(train, each) for kind, each in jobs.items()}
    scenarios |= {f"monitor {kind}": partial(monitor_loads, tmp_path, kind) for kind in jobs}
    scenarios |= {"bad models": refuse_bad_models, "bad calls": refuse_bad_calls}
    scenarios["zeros"] = refuse_experts_that_started_at_zero

    def check(name, outcomes):
        if name in jobs:
            assert_matches(jobs[name], outcomes)
        elif name.startswith("monitor"):
            folder = tmp_path / name.split()[1]
            assert figures(folder, "imbalance_layers.0") == [4, 1]
            assert figures(folder, "dropped_layers.1") == [0, 0.5 * (folder.name == "stacked")]

    run_scenarios(subtests, partial(run_on, "shm", 2), scenarios, check)
