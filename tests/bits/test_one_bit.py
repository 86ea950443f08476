"""The 1-bit optimizers: their steps, what they send, and how they meet the rest of the engine."""

import copy
import re
import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

import anyzero
from anyzero.errors import ConfigError
from anyzero.hal.collectives.traffic import comms_logger
from anyzero.optim import classes
from anyzero.runtime.fp16.onebit.adam import OnebitAdam
from anyzero.runtime.fp16.onebit.lamb import OnebitLamb
from anyzero.runtime.fp16.onebit.zoadam import ZeroOneAdam
from anyzero.tools.plan.needs import needs_of
from anyzero.tools.plan.setups import Setup, Training
from anyzero.utils import safe_get_full_grad, safe_get_full_optimizer_state
from tests.bits.one_bit_reference import (
    BETAS,
    DECAY,
    LR,
    PARAMS,
    ROWS,
    SEEN_EARLY,
    STEPS,
    WARM_UP,
    Job,
    Model,
    assert_matches_reference,
    assert_same,
    batch_for,
    on_a_grid,
    run_steps,
    train,
)
from tests.cli.commands import invoke
from tests.support.parity import weights_of
from tests.support.ranks import run_ranks
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import run_on

ADAM, ZERO_ONE = Job("OneBitAdam"), Job("ZeroOneAdam")
CLASSES = {"OneBitAdam": OnebitAdam, "ZeroOneAdam": ZeroOneAdam, "OneBitLamb": OnebitLamb}
APART = 14
"""A step after which 0/1 Adam's ranks have different weights."""


def from_each_rank(value):
    torch.distributed.all_gather_object(values := [None] * anyzero.comm.get_world_size(), value)
    return values


def are_alike(engine):
    first, *others = from_each_rank(weights_of(engine))
    return all(torch.equal(first[name], other[name]) for other in others for name in first)


def distance(first, second):
    return torch.cat([(first[name] - second[name]).flatten() for name in first]).norm().item()


def with_groups(name, groups_of, **config):
    """An engine whose optimizer the script has made, from DeepSpeed's class."""
    model, job = on_a_grid(Job(name).new_model()), Job(name)
    settings = {"lr": LR, "betas": BETAS, "weight_decay": DECAY, **PARAMS[name]}
    optimizer = CLASSES[name](groups_of(model), None, **settings)
    config = job.config() | {"optimizer": None} | config
    return anyzero.initialize(model=model, optimizer=optimizer, config=config)[0]


# ---- The arithmetic ------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("setup", "ranks"),
    [
        ("shm", 2),
        ("gloo", 3),
        ("sim", 2),
        pytest.param("gloo", 2, marks=pytest.mark.sweep),
        pytest.param("shm", 3, marks=pytest.mark.sweep),
    ],
)
def test_steps_equal_one_process_that_rounds_at_the_same_places(subtests, setup, ranks):
    jobs = {name: Job(name) for name in PARAMS}
    if ranks == 2:  # which average exactly in bf16, and after clipping or accumulating
        jobs["accumulation"] = Job("ZeroOneAdam", accumulation=2)
        jobs |= {f"{name} in bf16": Job(name, bf16=True) for name in PARAMS}
    else:
        jobs = {name: replace(job, clipping=0) for name, job in jobs.items()}
    jobs["rows in the warm-up"] = replace(
        jobs["OneBitAdam"], extra_config={"sparse_gradients": True}
    )

    def check(name, results):
        assert_matches_reference(jobs[name], results)

    scenarios = {name: partial(train, job) for name, job in jobs.items()}
    run_scenarios(subtests, partial(run_on, setup, ranks), scenarios, check)


def step_alone(make_optimizer, steps):
    model = ADAM.new_model()
    optimizer = make_optimizer(model.parameters(), lr=LR, eps=1e-3, weight_decay=DECAY)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        model(*batch_for(step, 0, 0)).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(
    ("ours", "exact"),
    [
        (OnebitAdam, partial(classes.Adam, bias_correction=False)),
        (partial(OnebitAdam, bias_correction=True), torch.optim.AdamW),
        (partial(ZeroOneAdam, bias_correction=True), torch.optim.AdamW),
        (OnebitLamb, partial(classes.Lamb, bias_correction=False)),
        (
            partial(OnebitLamb, bias_correction=True, eps_inside_sqrt=True),
            partial(classes.Lamb, eps_inside_sqrt=True),
        ),
    ],
)
def test_the_warm_up_is_the_exact_optimizer(ours, exact):
    torch.testing.assert_close(step_alone(ours, 8), step_alone(exact, 8))


def test_exact_steps_of_zero_one_adam_grow_rarer():
    weight = nn.Parameter(torch.ones(3))
    optimizer, exact_steps = ZeroOneAdam([weight], var_update_scaler=3, var_freeze_step=50), []
    for step in range(1, 80):
        weight.grad = torch.ones(3)
        optimizer.step()
        if optimizer.state[weight]["variance_steps"] > len(exact_steps):
            exact_steps.append(step)
    assert exact_steps == [1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 32, 40, 48]


# ---- With the rest of the engine -----------------------------------------------------------------


def a_class_steps_as_the_config_does(name):
    engine = with_groups(name, Model.parameters)
    run_steps(engine, 1, STEPS)
    assert_same(weights_of(engine), train(Job(name))[0])


def an_overflow_on_one_rank_leaves_no_trace(name):
    """It comes in the warm-up, in a frozen step, and where 0/1 Adam's ranks would meet."""

    def train_in_fp16(overflows):
        fp16 = {"enabled": True, "initial_scale_power": 10, "hysteresis": 1}
        model, config = Job(name).new_model(), Job(name).config() | {"fp16": fp16}
        engine, optimizer, *_ = anyzero.initialize(model=model, config=config)

        def without_tiny_values(gradient):
            """Which of those fp16 loses depends on the loss scale, which each overflow halves."""
            unit = optimizer.loss_scale / 1024
            return ((gradient.float() / unit).round() * unit).half()

        for parameter in model.parameters():
            parameter.register_hook(without_tiny_values)
        for first, last in (1, 1), (2, 4), (5, 11), (12, STEPS):
            if overflows and first > 1:
                loss = engine(*batch_for(0, 0, 0))
                engine.backward(loss + model.gain.float() * (1e9 if engine.global_rank else 0))
                engine.step()
            run_steps(engine, first, last)
        assert optimizer.loss_scale == (128 if overflows else 1024)
        return weights_of(engine)

    assert_same(train_in_fp16(overflows=True), train_in_fp16(overflows=False))


def rows_with_no_variance_learn_and_stay_in_bounds(name):
    engine = Job(name).new_engine()
    run_steps(engine, 1, 6)
    table = engine.module.embed.weight
    assert not safe_get_full_optimizer_state(table, "exp_avg_sq")[SEEN_EARLY:].any()
    before = table.detach().clone()
    run_steps(engine, 7, 40)
    moved = (table - before * (1 - LR * DECAY) ** 34).square().mean(1).sqrt()
    assert 0.3 < moved[SEEN_EARLY:].mean() / moved[:SEEN_EARLY].mean() < 3


def a_mask_and_non_freeze_are_honoured(name):
    def groups_of(model):
        mask = torch.arange(ROWS)[:, None] < SEEN_EARLY
        special = {model.embed.weight, model.head.bias}
        return [
            {"params": [model.embed.weight], "exp_avg_mask": mask, "weight_decay": 0},
            {"params": [model.head.bias], "non_freeze": True},
            {"params": [p for p in model.parameters() if p not in special]},
        ]

    engine = with_groups(name, groups_of)
    model, state = engine.module, engine.optimizer.state
    before = model.embed.weight.detach().clone()
    run_steps(engine, 1, STEPS)
    assert (model.embed.weight != before).any(1).tolist() == [r < SEEN_EARLY for r in range(ROWS)]
    assert state[model.head.bias]["variance_steps"] == STEPS
    assert state[model.head.weight]["variance_steps"] <= 4
    assert are_alike(engine)


def a_script_may_read_and_clip_the_gradient_after_the_warm_up():
    engine = replace(ADAM, clipping=0).new_engine()
    run_steps(engine, 1, WARM_UP)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine.backward(engine(*batch_for(4, 0, engine.global_rank)))
        assert engine.module.gain.grad is None
        nn.utils.clip_grad_norm_(engine.module.parameters(), 1e-9)
        engine.step()
    if engine.global_rank == 0:
        assert any("1-bit" in str(warning.message) for warning in caught)
        assert any("clips them to that norm" in str(warning.message) for warning in caught)

    engine.backward(engine(*batch_for(5, 0, engine.global_rank)))
    gradients = [safe_get_full_grad(p) for p in engine.module.parameters()]
    norm = torch.cat([each.flatten() for each in gradients if each is not None]).norm().item()
    engine.step()
    assert engine.get_global_grad_norm() == pytest.approx(norm, rel=1e-5)
    assert are_alike(engine)


def ranks_that_are_apart_take_in_edits_and_resets():
    engine = ZERO_ONE.new_engine()
    run_steps(engine, 1, APART - 1)
    assert not are_alike(engine)
    with torch.no_grad():
        engine.module.hidden.weight.fill_(5)
    run_steps(engine, APART, STEPS)
    assert are_alike(engine)
    assert (engine.module.hidden.weight - 5).abs().max() < 0.2
    run_steps(engine, STEPS + 1, STEPS + 4)
    assert (engine.module.hidden.weight - 5).abs().max() < 0.5  # it has not become momentum

    run_steps(engine, STEPS + 5, STEPS + 5)
    assert not are_alike(engine)
    engine.optimizer.state.clear()
    run_steps(engine, 1, 1)
    assert are_alike(engine)


def a_parameter_that_is_added_later_has_its_own_warm_up():
    engine = with_groups("ZeroOneAdam", lambda model: [model.embed.weight, model.head.weight])
    run_steps(engine, 1, APART)
    engine.optimizer.add_param_group({"params": [engine.module.hidden.weight]})
    run_steps(engine, APART + 1, STEPS + 4)
    assert engine.optimizer.state[engine.module.hidden.weight]["variance_steps"] == 4
    assert are_alike(engine)


def bytes_in_collectives(engine, steps):
    """An all-reduce sends each byte twice as often as the others do."""
    comms_logger.tallies.clear()
    comms_logger.enabled = True
    for _ in range(steps):
        engine.backward(engine(torch.randn(2, 512, dtype=torch.bfloat16)).square().mean())
        engine.step()
    comms_logger.enabled = False
    tallies = comms_logger.tallies.items()
    return sum(size * each.count * (1 + (call == "all_reduce")) for (call, size), each in tallies)


def a_tenth_is_sent_and_the_plan_counts_the_memory(name):
    def new_model():
        return nn.Sequential(nn.Linear(512, 700), nn.Linear(700, 513))

    config = Job(name, bf16=True).config()
    engine = anyzero.initialize(model=new_model(), config=config)[0]
    in_bf16 = bytes_in_collectives(engine, 1)
    bytes_in_collectives(engine, 5)
    assert bytes_in_collectives(engine, 1) < in_bf16 / 10
    if name == "ZeroOneAdam":
        bytes_in_collectives(engine, 5)
        assert bytes_in_collectives(engine, 4) < 4 * in_bf16 / 30

    training = Training.named("bf16", name, accumulation=1)
    plan = needs_of(new_model(), training.config(Setup(0)), training.state_tensors, ranks=2)
    assert plan.state.total() == pytest.approx(engine.footprint().model_state, rel=1e-3)


def test_what_a_script_may_do(subtests):
    scenarios = [
        a_script_may_read_and_clip_the_gradient_after_the_warm_up,
        ranks_that_are_apart_take_in_edits_and_resets,
        a_parameter_that_is_added_later_has_its_own_warm_up,
    ]
    run_scenarios(subtests, partial(run_on, "gloo", 2), scenarios)


@pytest.mark.parametrize(
    "name",
    [
        "ZeroOneAdam",  # which has every kind of step
        pytest.param("OneBitAdam", marks=pytest.mark.sweep),
        pytest.param("OneBitLamb", marks=pytest.mark.sweep),
    ],
)
def test_with_the_rest_of_the_engine(subtests, name):
    functions = (
        a_class_steps_as_the_config_does,
        an_overflow_on_one_rank_leaves_no_trace,
        rows_with_no_variance_learn_and_stay_in_bounds,
        a_mask_and_non_freeze_are_honoured,
        a_tenth_is_sent_and_the_plan_counts_the_memory,
    )
    scenarios = [partial(function, name) for function in functions]
    run_scenarios(subtests, partial(run_on, "gloo", 2), scenarios)


# ---- Checkpoints ---------------------------------------------------------------------------------


def resume_is_bit_identical(name, folder):
    job = Job(name, bf16=True)
    expected, engine = train(job)[0], job.new_engine()
    for first, last in (1, 2), (3, 5), (6, APART), (APART + 1, STEPS):
        run_steps(engine, first, last)
        engine.save_checkpoint(folder / name, tag=last)
        saved, engine = weights_of(engine), job.new_engine()
        engine.load_checkpoint(folder / name, tag=last)
        assert_same(weights_of(engine), saved)
    assert_same(weights_of(engine), expected)
    engine.load_checkpoint(folder / name, tag=5)  # over an engine that has state of its own
    run_steps(engine, 6, STEPS)
    assert_same(weights_of(engine), expected)


def resume_on_other_ranks(name, folder):
    """The ranks take the data of those that saved, so the run should go on much as it did."""
    engine = Job(name, bf16=True).new_engine()
    engine.load_checkpoint(folder / name, tag=STEPS)
    end = weights_of(engine)
    engine.load_checkpoint(folder / name, tag=APART)
    start = weights_of(engine)
    for step in range(APART + 1, STEPS + 1):
        engine.backward(engine(*batch_for(step, 0, engine.global_rank % 2)))
        engine.step()
    assert are_alike(engine)
    assert engine.optimizer.state[engine.module.head.weight]["variance_steps"] <= 4
    moved = distance(weights_of(engine), start)
    assert 0.5 < moved / distance(end, start) < 2


def test_checkpoints(subtests, tmp_path):
    same = for_each(PARAMS, resume_is_bit_identical, tmp_path)
    run_scenarios(subtests, partial(run_on, "shm", 2), same)
    for ranks in (1, 3):
        others = for_each(PARAMS, resume_on_other_ranks, tmp_path)
        run_scenarios(subtests, partial(run_on, "shm", ranks), others)


def test_a_state_dict_resumes_without_an_engine():
    def step(model, optimizer, number):
        optimizer.zero_grad()
        model(*batch_for(number, 0, 0)).backward()
        optimizer.step()

    for name, kind in CLASSES.items():
        model = ADAM.new_model()
        optimizer = kind(model.parameters(), **PARAMS[name])
        for number in range(1, 9):
            step(model, optimizer, number)
        resumed = kind((twin := copy.deepcopy(model)).parameters(), **PARAMS[name])
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        step(model, optimizer, 9)
        step(twin, resumed, 9)
        assert_same(twin.state_dict(), model.state_dict())


# ---- Bad input -----------------------------------------------------------------------------------


def named(name, **params):
    return {"optimizer": {"type": name, "params": params}}


REFUSED = {
    "only at stage 0": {"zero_optimization": {"stage": 1}},
    "zero_quantized_gradients": {"zero_optimization": {"zero_quantized_gradients": True}},
    "Narrow state is not built": {"data_types": {"optimizer_state_dtype": "bf16"}},
    "is split by": {"sequence_parallel_size": 2},
    "freeze_step": named("OneBitAdam", freeze_step=0),
    "local_step_clipper": named("ZeroOneAdam", local_step_clipper=0),
    "factor_max": named("OneBitLamb", factor_min=5),
    "eps must be above 0": named("OneBitAdam", eps=0),
    "amsgrad": named("OneBitAdam", amsgrad=True),
    "comm_backend_name": named("OneBitAdam", comm_backend_name="pigeon"),
}


def refusals():
    for words, config in REFUSED.items():
        with pytest.raises(ConfigError, match=re.escape(words)):
            anyzero.initialize(model=Model(), config=ADAM.config() | config)
    with pytest.raises(ConfigError, match=r"OnebitLamb needs .* only at stage 0"):
        with_groups("OneBitLamb", Model.parameters, zero_optimization={"stage": 2})
    with pytest.raises(ConfigError, match="is split by"):
        anyzero.initialize(model=Model(), config=ADAM.config(), mesh={"tp": 2})
    with pytest.raises(ValueError, match="exp_avg_mask"):
        OnebitAdam([{"params": Model().parameters(), "exp_avg_mask": torch.ones(ROWS, 1)}])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        config = ADAM.config() | named("OneBitAdam", comm_backend_name="mpi")
        anyzero.initialize(model=Model(), config=config)
    return [str(warning.message) for warning in caught]


def test_what_cannot_work_is_refused_by_name():
    assert any("cuda_aware have no effect" in text for text in run_ranks(2, refusals)[0])


def test_the_plan_offers_only_stage_0(tmp_path):
    machine = ["--ranks", "8", "--device-memory", "80GiB", "--host-memory", "512GiB"]
    options = ["--optimizer", "OneBitAdam", *machine, "-o", tmp_path / "config.json"]
    assert "The fastest that fits is stage 0" in invoke("plan", "1B", *options).output
    assert invoke("config", "check", tmp_path / "config.json").exit_code == 0
    too_large = invoke("plan", "7B", *options, "--overwrite")
    assert too_large.exit_code == 1
    assert "Nothing fits" in too_large.output
    assert "stage 3" not in too_large.output
