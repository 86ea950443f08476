"""Narrow state with hpZ, `zero.Init`, background saves and pipelines, on four ranks."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero.utils import safe_set_full_fp32_param
from tests.bits.narrow_jobs import (
    Job,
    assert_matches_one_process,
    assert_same,
    run_steps,
    train,
    values_of,
)
from tests.parallel import support as split
from tests.parallel.pipelines import support as pipelines
from tests.support.parity import adamw, weights_of
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on


def hpz_changes_no_bit():
    job = Job()
    assert_matches_one_process(job, wanted := train(job))
    assert_same(train(job.at(3, zero_hpz_partition_size=2)), wanted)


def a_model_from_zero_init_trains_as_any_other():
    job = Job()
    with anyzero.zero.Init(config_dict_or_path=job.config()):
        model, optimizer = job.new_model()
    engine = anyzero.initialize(model=model, optimizer=optimizer, config=job.config())[0]
    plain, start = job.new_engine(), weights_of(engine)
    assert all(values.any() for values in start.values())
    for name, parameter in plain.module.named_parameters():
        safe_set_full_fp32_param(parameter, start[name])
    assert_same(*(trained(job, each, range(4)) for each in (engine, plain)))


def a_background_save_holds_the_step_that_asked_for_it(folder):
    job = Job().at(1)
    model, optimizer = job.new_model()
    config = job.config() | {"checkpoint": {"background": True}}
    engine = anyzero.initialize(model=model, optimizer=optimizer, config=config)[0]
    run_steps(engine, range(4))
    engine.save_checkpoint(folder)
    wanted = trained(job, engine, range(4, 7))
    dist.barrier()
    other = job.new_engine()
    other.load_checkpoint(folder)
    assert_same(trained(job, other, range(4, 7)), wanted)


def trained(job, engine, steps):
    run_steps(engine, steps)
    values = values_of(job, engine)
    engine.destroy()
    return values


def a_pipeline_keeps_tied_copies_equal_and_resumes(schedule, stage, folder):
    keys = {key: Job().config()[key] for key in ("bf16", "data_types")}
    del keys["data_types"]["keep_in_fp32_modules"]
    job = pipelines.job(schedule, 2, config=keys, stage=stage, optimizer=adamw)
    engine, other = job.new_engine(), job.new_engine()
    split.run_steps(job, engine, range(2))
    engine.save_checkpoint(folder)
    other.load_checkpoint(folder)
    weights = split.run_steps(job, engine, [2]).weights
    assert_same(split.run_steps(job, other, [2]).weights, weights)

    tied, copies = engine.module.head.weight, [None] * dist.get_world_size()
    with anyzero.zero.GatheredParameters([tied]):
        dist.all_gather_object(copies, tied.detach().float())
    assert_same(copies, [weights["embed.weight"]] * len(copies))

    exact = split.train_reference(replace(job, steps=3), engine.dp_world_size)[0].weights
    start = dict(job.new_model().named_parameters())
    error, moved = (
        torch.cat([(each[name] - exact[name]).flatten() for name in exact]).norm()
        for each in (weights, start)
    )
    assert error < 0.35 * moved
    engine.destroy()
    other.destroy()


@pytest.mark.sweep
def test_narrow_state_with_other_features(subtests, tmp_path):
    in_a_pipeline = a_pipeline_keeps_tied_copies_equal_and_resumes
    scenarios = {
        "hpZ": hpz_changes_no_bit,
        "zero.Init": a_model_from_zero_init_trains_as_any_other,
        "background": partial(a_background_save_holds_the_step_that_asked_for_it, tmp_path / "a"),
        "1f1b": partial(in_a_pipeline, "1f1b", 1, tmp_path / "1f1b"),
        "zero-bubble": partial(in_a_pipeline, "zero-bubble", 3, tmp_path / "zero-bubble"),
    }
    run_scenarios(subtests, partial(run_on, "shm", 4), scenarios)
