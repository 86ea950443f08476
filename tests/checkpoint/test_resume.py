"""Training goes on as if it had never stopped."""

import random
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from anyzero import zero
from anyzero.checkpoint.format import ranges, reader
from anyzero.lr_schedules import WarmupDecayLR
from anyzero.optim import classes
from tests.checkpoint.models import batch, new_model, two_groups
from tests.checkpoint.support import (
    adamw,
    assert_follows_reference,
    assert_identical,
    nadam,
    new_engine,
    on_rank_zero,
    refusal,
    sgd,
    state_of,
    train,
    warns_on_rank_zero,
)
from tests.sim.support import on_sim_ranks
from tests.support.parity import weights_of
from tests.support.ranks import TRANSPORTS, run_ranks
from tests.support.scenarios import run_scenarios

STAGES = range(4)
OPTIMIZERS = {0: nadam, 1: sgd, 2: nadam, 3: adamw}
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 3}}


def adafactor(model):
    return torch.optim.Adafactor([p for p in model.parameters() if p.requires_grad], lr=0.01)


def lion(model):
    return classes.Lion(two_groups(model))


def lamb(model):
    return classes.Lamb(two_groups(model))


def resume_with_dropout(folder, stage, optimizer, config):
    def finish(engine):
        train(engine, 2)
        draws = [random.random(), np.random.rand(), engine.optimizer.loss_scale]
        return state_of(engine), draws, engine.global_samples

    engine = new_engine(stage, new_model(dropout=0.3), optimizer, **config)
    table = engine.module.table.clone()
    torch.manual_seed(100 + dist.get_rank())
    assert train(engine, 2).save_checkpoint(folder) is True
    expected = finish(engine)
    resumed = new_engine(stage, new_model(seed=1, dropout=0.3), optimizer, **config)
    assert resumed.load_checkpoint(folder) == (str(folder / "global_step2"), {})
    assert_identical(finish(resumed), expected)
    assert_identical(resumed.module.table, table)
    assert table.dtype == torch.float32


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_same_layout_resumes_bit_for_bit(tmp_path, transport, subtests):
    cases = [(3, adamw, BF16), (2, sgd, {"gradient_accumulation_steps": 3})]
    if transport == "shm":
        cases += [(stage, OPTIMIZERS[stage], {}) for stage in STAGES]
        cases += [
            (0, adafactor, {}),
            (1, adamw, FP16),
            (1, lion, {"scheduler": partial(WarmupDecayLR, total_num_steps=6, warmup_num_steps=3)}),
            (3, lamb, {}),
            (3, adamw, {"checkpoint": {"background": True}}),
        ]
    scenarios = {
        f"stage {stage}, {optimizer.__name__}, {list(config)}": partial(
            resume_with_dropout, tmp_path, stage, optimizer, config
        )
        for stage, optimizer, config in cases
    }
    run_scenarios(subtests, partial(run_ranks, 2), scenarios, env=TRANSPORTS[transport])


def save_each_stage(folder):
    for stage in STAGES:
        train(new_engine(stage, optimizer=OPTIMIZERS[stage]), 2).save_checkpoint(folder, stage)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("each stage")
    run_ranks(2, save_each_stage, folder)
    return folder


def resume_each(folder, pairs):
    results = {}
    for source, stage in pairs:
        engine = new_engine(stage, optimizer=OPTIMIZERS[source], seed=1)
        engine.load_checkpoint(folder, source)
        results[source, stage] = weights_of(train(engine, 2))
    return results


def assert_all_follow(results):
    for (source, stage), weights in results.items():
        assert_follows_reference(weights, 4, OPTIMIZERS[source], label=f"{source} to {stage}")


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_any_stage_resumes_at_any_other_on_any_number_of_ranks(saved, ranks):
    pairs = [(a, b) for a in STAGES for b in STAGES if ranks == 2 or (a + b) % 2 == ranks // 2]
    assert_all_follow(run_ranks(ranks, resume_each, saved, pairs)[-1])


def resume_and_save_on_sim(sim, source, folder):
    results = resume_each(source, [(3, 3), (0, 2)])
    train(new_engine(3), 2).save_checkpoint(folder, 3)
    engine = train(new_engine(1, optimizer=sgd, checkpoint={"background": True}), 2)
    engine.save_checkpoint(folder, 1)
    train(engine, 1).wait_for_checkpoint()
    drawn = torch.rand(3, device=engine.device).cpu()
    engine.load_checkpoint(folder, 1)
    assert_identical(torch.rand(3, device=engine.device).cpu(), drawn)
    return results


def test_checkpoints_move_between_accelerators(saved, tmp_path):
    results, faults = on_sim_ranks(2, resume_and_save_on_sim, saved, tmp_path)
    assert faults == ([], [])
    assert_all_follow(results[0])
    assert_all_follow(run_ranks(1, resume_each, tmp_path, [(3, 0), (1, 3)])[0])


def save_what_differs_by_rank(folder):
    engine = train(new_engine(), 1)
    torch.manual_seed(dist.get_rank())
    random.seed(5)
    engine.save_checkpoint(folder, client_state={"rank": dist.get_rank()})
    return engine.module.counter.mean.item(), torch.rand(()).item(), random.random()


def load_what_differs_by_rank(folder):
    engine = new_engine()
    torch.manual_seed(77)
    random.seed(78)
    _, client = engine.load_checkpoint(folder)
    return client["rank"], engine.module.counter.mean.item(), torch.rand(()).item(), random.random()


def test_each_rank_gets_its_own_back_and_new_ranks_get_something_sensible(tmp_path):
    first, second = run_ranks(2, save_what_differs_by_rank, tmp_path)
    assert first[0] != second[0]
    assert run_ranks(2, load_what_differs_by_rank, tmp_path) == [(0, *first), (1, *second)]
    own_draw = torch.rand((), generator=torch.Generator().manual_seed(77)).item()
    assert run_ranks(3, load_what_differs_by_rank, tmp_path) == [
        (0, first[0], draw, first[2]) for draw in (first[1], second[1], own_draw)
    ]


def draw_after_loading(folder):
    engine = new_engine()
    torch.manual_seed(70 + dist.get_rank())
    random.seed(78)
    engine.load_checkpoint(folder)
    return torch.rand(()).item(), random.random()


def test_ranks_that_are_seeded_apart_stay_apart_after_a_save_on_one(tmp_path):
    [(_, *saved)] = run_ranks(1, save_what_differs_by_rank, tmp_path)
    own_draw = torch.rand((), generator=torch.Generator().manual_seed(71)).item()
    assert run_ranks(2, draw_after_loading, tmp_path) == [tuple(saved), (own_draw, saved[1])]


def changes_of_precision_and_accumulation(folder):
    source = train(new_engine(**BF16), 1)
    source.save_checkpoint(folder)
    engine = new_engine(1, seed=1)
    engine.load_checkpoint(folder)
    assert_identical(weights_of(engine), weights_of(source))

    train(new_engine(), 2).save_checkpoint(folder)
    engine = new_engine(2, seed=1, gradient_accumulation_steps=3)
    engine.load_checkpoint(folder)
    assert_follows_reference(weights_of(train(engine, 2)), 4)


def an_overflow_and_a_model_built_sharded(folder):
    config = {"fp16": FP16["fp16"] | {"hysteresis": 1}}
    source = train(new_engine(1, **config), 1)
    source.backward(source(batch(0)) * float("inf"))
    source.step()
    source.save_checkpoint(folder)
    with zero.Init():
        model = new_model(seed=1)
    engine = new_engine(3, model, **config)
    engine.load_checkpoint(folder)
    assert (engine.skipped_steps, engine.optimizer.loss_scale) == (1, 8)
    torch.testing.assert_close(weights_of(train(engine, 1)), weights_of(train(source, 1)))
    assert engine.optimizer.settings() == source.optimizer.settings()


def the_middle_of_an_accumulation(folder):
    engine = train(new_engine(gradient_accumulation_steps=3), 1)
    rows = batch(1, engine.global_rank, engine.world_size)
    for index, row in enumerate(rows.chunk(3)):
        engine.backward(engine(row))
        engine.step()
        if index == 0:
            with warns_on_rank_zero("middle of an accumulation"):
                engine.save_checkpoint(folder)
    assert_follows_reference(weights_of(engine), 2)
    engine.backward(engine(rows))  # which the load must forget
    engine.step()
    with warns_on_rank_zero("begins again"):
        engine.load_checkpoint(folder)
    assert_follows_reference(weights_of(train(engine, 1)), 2)


def parts_of_a_checkpoint(folder):
    source = train(new_engine(), 2)
    source.save_checkpoint(folder, client_state={"epoch": 1})
    on_rank_zero(lambda: [path.unlink() for path in folder.glob("*/*-optimizer*")])
    engine, rates = new_engine(seed=1), [0.01, 0.02]
    assert engine.load_checkpoint(folder, load_module_only=True)[1] == {"epoch": 1}
    assert_identical(weights_of(engine), weights_of(source))
    assert (engine.global_steps, engine.get_lr(), engine.module.counter.calls) == (0, rates, 2)
    engine.load_checkpoint(folder, load_optimizer_states=False, load_lr_scheduler_states=False)
    assert (engine.global_steps, engine.get_lr()) == (2, rates)
    engine.load_checkpoint(folder, load_optimizer_states=False)
    assert engine.get_lr() == source.get_lr()
    assert not engine.optimizer.state_dict()["state"]


def engines_with_no_optimizer_or_no_step(folder):
    source = train(new_engine(), 1)
    source.save_checkpoint(folder, "trained")
    runner = new_engine(optimizer=None, seed=1)
    runner.load_checkpoint(folder)
    runner.save_checkpoint(folder, "bare")
    engine = new_engine(seed=2)
    with warns_on_rank_zero("no state for the optimizer"):
        engine.load_checkpoint(folder)
    assert_identical(weights_of(engine), weights_of(source))
    new_engine().save_checkpoint(folder)
    source.load_checkpoint(folder)
    assert_follows_reference(weights_of(train(source, 2)), 2)
    source.destroy()
    assert "destroyed" in refusal(source.save_checkpoint, folder)


def excluded_frozen_parameters(folder):
    source = train(new_engine(), 1)
    source.save_checkpoint(folder, exclude_frozen_parameters=True)
    engine = new_engine(seed=1)
    frozen = {"blocks.0.up.weight": weights_of(engine)["blocks.0.up.weight"]}
    engine.load_checkpoint(folder)
    assert_identical(weights_of(engine), weights_of(source) | frozen)
    thawed = new_engine(model=new_model().requires_grad_())
    assert "Missing from it: blocks.0.up.weight." in refusal(thawed.load_checkpoint, folder)


def compiled_models_and_edits(folder):
    model = new_model()
    model.blocks[1] = torch.compile(model.blocks[1], backend="eager")
    source = new_engine(1, torch.compile(model, backend="eager"), **BF16)
    with torch.no_grad():
        model.gain.fill_(3)
    source.save_checkpoint(folder)
    plain = new_engine(seed=1)
    plain.load_checkpoint(folder)
    assert_identical([*weights_of(plain).values()], [*weights_of(source).values()])
    assert weights_of(plain)["gain"] == 3
    train(plain, 1).save_checkpoint(folder)
    source.load_checkpoint(folder)
    assert_identical(model.counter.mean, plain.module.counter.mean)


def a_custom_load_function(folder):
    def all_but_the_gain(src, dst):
        dst.load_state_dict({k: v for k, v in src.items() if k != "gain"}, strict=False)

    source = new_engine(**BF16)
    train(source, 4).save_checkpoint(folder)
    model = new_model(seed=1)
    model.gain.data.fill_(5)
    engine = new_engine(model=model, **BF16)
    engine.load_checkpoint(folder, custom_load_fn=all_but_the_gain)
    assert_identical(weights_of(engine), weights_of(source) | {"gain": torch.tensor(5.0)})
    assert engine.global_steps == 4
    assert "only partly" in refusal(engine.load_checkpoint, folder, custom_load_fn=lambda: None)


def tensors_of_many_chunks_and_files(folder):
    def engine_at(stage, seed):
        torch.manual_seed(seed)
        model = nn.Linear(2003, 1709)
        model.empty = nn.Parameter(torch.empty(0, 3))
        return new_engine(stage, model, optimizer=None)

    ranges.MAX_FILE_BYTES = 9 << 20
    for source, engine in [(engine_at(0, 0), engine_at(3, 1)), (engine_at(3, 2), engine_at(0, 3))]:
        source.save_checkpoint(folder)
        engine.load_checkpoint(folder)
        assert_identical(weights_of(engine), weights_of(source))
        assert max(path.stat().st_size for path in folder.glob("*/*")) < 10 << 20
    with patch.object(reader, "checksum", wraps=reader.checksum) as checksum:
        source.load_checkpoint(folder)
    # A rank reads its own half twice, to verify and to load, and not the other's.
    assert sum(len(call.args[0]) for call in checksum.call_args_list) < 1.02 * 4 * 2003 * 1709


SITUATIONS = [
    changes_of_precision_and_accumulation,
    an_overflow_and_a_model_built_sharded,
    the_middle_of_an_accumulation,
    parts_of_a_checkpoint,
    engines_with_no_optimizer_or_no_step,
    excluded_frozen_parameters,
    compiled_models_and_edits,
    a_custom_load_function,
    tensors_of_many_chunks_and_files,
]


@pytest.mark.parametrize("situation", SITUATIONS)
def test_resuming_with(tmp_path, situation):
    run_ranks(2, situation, tmp_path)
