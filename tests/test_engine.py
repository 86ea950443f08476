"""The engine's calls, and what `initialize` takes and refuses."""

import gc
import inspect
import json
import math
from argparse import Namespace
from unittest import TestCase

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyzero
from anyzero.errors import AnyzeroError, ConfigError
from tests.support.models import LanguageModel, tokens_for
from tests.support.parity import (
    Recipe,
    adamw,
    assert_matches_reference,
    run_steps,
    sgd,
    weights_of,
)
from tests.support.ranks import GLOO, run_ranks
from tests.support.setups import SETUPS, run_on

SGD = {"train_micro_batch_size_per_gpu": 2, "optimizer": {"type": "SGD", "params": {"lr": 0.1}}}


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_initialize_has_deepspeeds_signature():
    expected = (
        "args model optimizer model_parameters training_data lr_scheduler distributed_port mpu "
        "dist_init_required collate_fn config mesh_param config_params"
    )
    parameters = inspect.signature(anyzero.initialize).parameters.values()
    assert [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY] == expected.split()


def initialize_from_a_file(path):
    model = LanguageModel()
    engine, optimizer, loader, scheduler = anyzero.initialize(
        Namespace(deepspeed_config=path), model, training_data=list(range(8))
    )
    assert (engine.module, engine.optimizer, scheduler) == (model, optimizer, None)
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert optimizer.param_groups[0]["lr"] == 0.1
    assert (engine.train_batch_size(), engine.config) == (4, SGD)
    assert engine.blocks is model.blocks
    assert engine.get_global_grad_norm() is None
    return [item for batch in loader for item in batch.tolist()]


def test_initialize_returns_what_deepspeeds_does(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SGD))
    first, second = run_ranks(2, initialize_from_a_file, str(tmp_path / "config.json"))
    assert sorted(first + second) == list(range(8))


def two_backwards_for_each_step(stage):
    engine, norms = Recipe().new_engine(stage), []
    for step in range(3):
        engine.backward(100 * engine(tokens_for(9, 9, 9)))
        [engine, engine.module, engine.optimizer.optimizer][step].zero_grad()
        losses = [engine(tokens_for(step, micro, engine.global_rank)) / 2 for micro in range(2)]
        with torch.inference_mode():
            engine(tokens_for(9, 9, 9))
        engine.backward(losses[0])
        losses[1].backward()
        engine.step()
        norms.append(engine.get_global_grad_norm())
    return [(weights_of(engine), norms)]


@pytest.mark.parametrize("stage", range(4))
def test_gradients_add_up_until_the_step_or_zero_grad(stage):
    results = run_ranks(3, two_backwards_for_each_step, stage, env=GLOO)
    assert_matches_reference(Recipe(accumulation=2), results)


def train_around_a_bad_step(recipe, stage):
    engine = recipe.new_engine(stage)
    norms = run_steps(engine, [0])
    before = weights_of(engine)
    engine.step()
    assert (engine.global_steps, engine.skipped_steps) == (1, 0)
    engine.backward(engine(tokens_for(0, 0, 0)) * (math.inf if engine.global_rank else 1))
    with TestCase().assertLogs("anyzero") as logged:
        engine.step()
    assert "step was skipped" in logged.output[0]
    assert (engine.skipped_steps, engine.optimizer.overflow) == (1, True)
    assert_same(weights_of(engine), before)
    norms += run_steps(engine, [1, 2])
    return [(weights_of(engine), norms)]


@pytest.mark.parametrize(("optimizer", "stage"), [(adamw, 3), (sgd, 1)])
def test_a_step_with_no_gradient_or_an_infinite_one_changes_nothing(optimizer, stage):
    recipe = Recipe(optimizer=optimizer)
    assert_matches_reference(recipe, run_ranks(2, train_around_a_bad_step, recipe, stage))


def plain_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def hand_the_model_from_engine_to_engine():
    recipe = Recipe(optimizer=plain_sgd)
    model, norms = recipe.new_model(), []
    for step, stage in enumerate([3, 3, 2]):
        engine, *_ = anyzero.initialize(None, model, plain_sgd(model), config=recipe.config(stage))
        norms += run_steps(engine, [step])
        if step == 1:
            engine.destroy()
        del engine, _
        gc.collect()
    engine, *_ = anyzero.initialize(None, model, plain_sgd(model), config=recipe.config(3))
    engine.destroy()
    with pytest.raises(AnyzeroError, match="destroyed"):
        engine.step()
    assert engine.footprint().model_state == engine.footprint().weights
    assert model(tokens_for(0, 0, 0)).isfinite()
    return [(weights_of(engine), norms)]


def test_a_model_keeps_its_weights_when_its_engine_is_dropped_or_destroyed():
    results = run_ranks(2, hand_the_model_from_engine_to_engine)
    assert_matches_reference(Recipe(optimizer=plain_sgd), results)


def run_without_an_optimizer():
    recipe, tokens = Recipe(), tokens_for(0, 0, 0)
    engine, optimizer, *_ = anyzero.initialize(model=recipe.new_model(), config=recipe.config(3))
    plain = recipe.new_model()
    assert optimizer is None
    with torch.no_grad():
        assert engine(tokens) == plain(tokens)
        x = plain.embed(tokens)
        assert_same(engine.module.blocks[2].up(x), plain.blocks[2].up(x))
    assert engine.footprint().gathered == 0
    with pytest.raises(AnyzeroError, match="no optimizer"):
        engine.backward(engine(tokens))


def test_a_sharded_model_or_any_part_of_it_runs_without_an_optimizer():
    run_ranks(2, run_without_an_optimizer)


def train_part_of_a_model_that_edits_its_weights():
    def build():
        torch.manual_seed(0)
        layers = [nn.Embedding(9, 4, max_norm=0.5), torch.jit.script(nn.Linear(4, 4))]
        model = nn.Sequential(*layers, nn.Linear(4, 4))
        return model, torch.optim.SGD(model[:2].parameters(), lr=0.5)

    (model, optimizer), (plain, plain_optimizer) = build(), build()
    schedule = torch.optim.lr_scheduler.ConstantLR
    engine, *_ = anyzero.initialize(
        model=model, optimizer=optimizer, lr_scheduler=schedule, config=Recipe().config(3)
    )
    plain_schedule = schedule(plain_optimizer)
    for _ in range(2):
        engine.backward(engine(torch.arange(6)).square().sum())
        engine.step()
        plain.zero_grad()
        plain(torch.arange(6)).square().sum().backward()
        plain_optimizer.step()
        plain_schedule.step()
    torch.testing.assert_close(weights_of(engine), dict(plain.named_parameters()))
    assert model[2].weight.grad is None


def test_edits_in_forward_torchscript_and_untrained_parameters_work_at_stage_3():
    run_ranks(2, train_part_of_a_model_that_edits_its_weights)


def initialize_twice_in_bf16():
    recipe = Recipe(bf16=True, extra_config={"optimizer": {"type": "Adagrad"}})
    first = recipe.new_engine(3)
    run_steps(first, [0])
    masters = weights_of(first)
    second, *_ = anyzero.initialize(model=first.module, config=recipe.config(3))
    assert_same(weights_of(second), masters)
    run_steps(second, [1])


def test_a_second_engine_starts_from_the_first_ones_masters():
    run_ranks(2, initialize_twice_in_bf16)


def train_with_buffers_in_bf16():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    model.register_buffer("table", torch.full([3], math.pi + dist.get_rank()))
    config = SGD | {"bf16": {"enabled": True}, "data_types": {"keep_in_fp32_modules": ["spare"]}}
    model.spare = nn.Parameter(torch.ones(1))
    engine, *_ = anyzero.initialize(model=model, config=config)
    engine.backward(engine(torch.randn(5, 4).to(engine.device, torch.bfloat16)).square().mean())
    engine.step()
    assert_same(model.table.cpu(), torch.full([3], math.pi))
    assert (model[0].weight.dtype, model.spare.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("setup", SETUPS)
def test_buffers_start_as_rank_zeros_and_keep_their_precision(setup):
    run_on(setup, 2, train_with_buffers_in_bf16)


def start_badly():
    rank, messages = dist.get_rank(), []
    stray = torch.optim.SGD([nn.Parameter(torch.ones(2))], lr=1)
    tied_by_data = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    tied_by_data[1].weight.data = tied_by_data[0].weight.data
    for arguments in (
        {"model": LanguageModel(width=19 + rank), "config": SGD},
        {"config": SGD | {"zero_optimization": {"stage": rank}}},
        {"config": "absent.json" if rank else SGD},
        {"config": SGD | {"train_batch_size": 5}},
        {"config": SGD, "optimizer": stray},
        {"config": SGD, "model": tied_by_data},
        {"config": SGD, "mpu": object()},
        {},
    ):
        arguments = {"model": LanguageModel(), **arguments}
        before = {name: p.clone() for name, p in arguments["model"].named_parameters()}
        with pytest.raises(ConfigError) as caught:
            anyzero.initialize(**arguments)
        assert_same(dict(arguments["model"].named_parameters()), before)
        messages.append(str(caught.value))
    return messages


def test_a_bad_start_raises_on_every_rank_and_leaves_the_model_alone():
    expected = [
        "but rank 1 has embed.weight ((37, 20)",
        "rank 0 has zero_optimization.stage 0, but rank 1 has zero_optimization.stage 1",
        "'absent.json' cannot be read",
        "2 * 1 * 2 = 4",
        "not a parameter of the model",
        "0.weight and 1.weight are two parameters over the same memory",
        "none of get_data_parallel_group",
        "needs config=",
    ]
    for messages in run_ranks(2, start_badly):
        for part, message in zip(expected, messages, strict=True):
            assert part in message


def change_what_is_trained():
    model = LanguageModel()
    engine, optimizer, *_ = anyzero.initialize(model=model, config=SGD)
    with pytest.raises(AnyzeroError, match=r"Call engine\.step"):
        optimizer.optimizer.step()
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    with pytest.raises(AnyzeroError, match="not a parameter of the model"):
        run_steps(engine, [0])


def test_what_would_silently_train_wrongly_is_refused():
    run_ranks(1, change_what_is_trained)


def change_the_micro_batch_size():
    engine = Recipe(accumulation=2).new_engine(3)
    assert engine.get_batch_info() == (12, 3, 2)
    norms = run_steps(engine, [0])

    engine.set_train_micro_batch_size(5)
    assert engine.get_batch_info() == (20, 5, 2)
    assert (engine.train_batch_size(), engine.train_micro_batch_size_per_gpu()) == (20, 5)
    norms += run_steps(engine, [1, 2], five_rows_after_the_first_step)
    assert (engine.global_steps, engine.global_samples) == (3, 12 + 20 + 20)

    with pytest.raises(ConfigError, match="which is 10, and 12 is not"):
        engine.set_train_batch_size(12)
    assert engine.get_batch_info() == (20, 5, 2)
    engine.set_train_batch_size(30)
    assert engine.get_batch_info() == (30, 5, 3)
    return [(weights_of(engine), norms)]


def five_rows_after_the_first_step(step, micro_step, rank):
    tokens = tokens_for(step, micro_step, rank)
    return torch.cat([tokens, tokens[:2].flip(1)]) if step else tokens


def test_a_new_micro_batch_size_changes_the_whole_batch_and_not_the_accumulation():
    recipe = Recipe(accumulation=2, batch=five_rows_after_the_first_step)
    assert_matches_reference(recipe, run_ranks(2, change_the_micro_batch_size))
