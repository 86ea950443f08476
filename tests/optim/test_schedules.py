"""The schedules apply what DeepSpeed's engine does.

deepspeed_schedules.json has what DeepSpeed 0.20.3 handed AdamW at each of its first steps, for
the groups of `new_optimizer`: the two rates, and the first group's betas.
"""

import json
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.optim.lr_scheduler import LRScheduler

import anyzero
from anyzero import lr_schedules
from anyzero.config import parse_config
from anyzero.errors import AnyzeroWarning, ConfigError
from anyzero.optim.from_config.factory import build_scheduler
from tests.support.ranks import run_ranks
from tests.support.scenarios import run_scenarios

CASES = json.loads(Path(__file__).with_name("deepspeed_schedules.json").read_text())


def new_optimizer(model=None):
    model = model or torch.nn.Linear(2, 2)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.03}]
    return torch.optim.AdamW(groups, lr=0.02)


def settings_of(optimizer):
    groups = optimizer.param_groups
    return [*(group["lr"] for group in groups), *groups[0]["betas"]]


def from_config(name, params):
    config = parse_config({"scheduler": {"type": name, "params": params}})
    return build_scheduler(config, new_optimizer())


def applied_by_engine(case):
    model, applied = torch.nn.Linear(2, 2), []
    optimizer = new_optimizer(model)
    config = {"train_batch_size": 1, "scheduler": {key: case[key] for key in ("type", "params")}}
    engine, _, _, scheduler = anyzero.initialize(model=model, optimizer=optimizer, config=config)
    optimizer.register_step_pre_hook(lambda *_: applied.append(settings_of(optimizer)))
    for _ in case["applied"]:
        engine.step()  # with no backward, it must not move the schedule
        assert scheduler.get_last_lr() == settings_of(optimizer)[:2]
        engine.backward(engine(torch.ones(1, 2)).sum())
        engine.step()
    return applied


def test_the_engine_applies_deepspeeds_values_from_the_first_step(subtests):
    def check(name, results):
        case, (applied,) = cases[name], results
        assert applied == [pytest.approx(step, rel=1e-7) for step in case["applied"]], case

    assert {case["type"] for case in CASES} == set(lr_schedules.VALID_LR_SCHEDULES)
    cases = {f"{index}: {case['type']}": case for index, case in enumerate(CASES)}
    scenarios = {name: partial(applied_by_engine, case) for name, case in cases.items()}
    run_scenarios(subtests, partial(run_ranks, 1), scenarios, check)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["type"])
def test_a_schedule_resumes_from_its_state_or_from_an_iteration(case):
    first, loaded = (from_config(case["type"], case["params"]) for _ in range(2))
    assert isinstance(first, LRScheduler)
    for steps, expected in enumerate(case["applied"]):
        loaded.load_state_dict(first.state_dict())
        placed = from_config(case["type"], case["params"] | {"last_batch_iteration": steps - 1})
        for scheduler in loaded, placed:
            assert settings_of(scheduler.optimizer) == pytest.approx(expected, rel=1e-7)
        first.step()


def test_the_cosines_ratio_is_its_rate_over_the_optimizers():
    params = {"total_num_steps": 8, "warmup_num_steps": 3, "warmup_min_ratio": 0.2}
    scheduler = from_config("WarmupCosineLR", params)
    for _ in range(10):
        assert scheduler.get_lr_ratio() == pytest.approx(scheduler.get_last_lr()[1] / 0.03)
        scheduler.step()


def initialize_with_schedulers():
    model = torch.nn.Linear(2, 2)
    initialize = partial(anyzero.initialize, model=model, config={"train_batch_size": 1})
    scheduler = lr_schedules.WarmupLR(optimizer := new_optimizer(model))
    with pytest.warns(AnyzeroWarning, match="made for another optimizer"):
        initialize(optimizer=new_optimizer(model), lr_scheduler=scheduler)
    with warnings.catch_warnings():
        warnings.simplefilter("error", AnyzeroWarning)
        # As Accelerate does under offload: another optimizer, with the same groups.
        initialize(optimizer=torch.optim.Adam(optimizer.param_groups), lr_scheduler=scheduler)


def test_a_scheduler_that_could_not_change_the_rates_draws_a_warning():
    run_ranks(1, initialize_with_schedulers)


def test_the_config_may_name_a_torch_scheduler():
    scheduler = from_config("ConstantLR", {"factor": 0.5, "_comment": "halved"})
    assert scheduler.get_last_lr() == [0.01, 0.015]


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("WarmupLR", {"warmup_max_lr": "auto"}, 'scheduler.params.warmup_max_lr is "auto"'),
        ("WarmupLR", {"warmup_num_steps": -1}, "warmup_num_steps: .* greater than or equal to 0"),
        ("WarmupLR", {"warmup_type": "cubic"}, "warmup_type: .*'log' or 'linear'"),
        ("WarmupLR", {"warmup_steps": 3}, "warmup_steps: Unexpected"),
        ("WarmupLR", {"warmup_min_lr": [0]}, "warmup_min_lr has 1 values, but .* 2 groups"),
        ("WarmupDecayLR", {}, "total_num_steps: Missing"),
        ("StepLR", {}, "does not suit StepLR: .*step_size"),
        ("Warmup", {}, "'Warmup', which is unknown. Use one of .*WarmupLR"),
        (None, {"gamma": 1}, "scheduler.type is ''"),
    ],
)
def test_bad_params_are_named(name, params, message):
    with pytest.raises(ConfigError, match=message):
        from_config(name, params)
