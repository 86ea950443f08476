"""`checkpoint.auto_dir`: when a run saves, what it resumes from, and what it refuses."""

import shutil
import signal
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

from anyzero.checkpoint.auto.intervals import Interval, seconds_between_saves
from anyzero.config import parse_config
from anyzero.errors import ConfigError
from tests.checkpoint.models import new_model
from tests.checkpoint.support import (
    MANIFEST,
    assert_follows_reference,
    assert_identical,
    new_engine,
    on_rank_zero,
    refusal,
    sgd,
    state_of,
    train,
    warns_on_rank_zero,
)
from tests.parallel.pipelines.support import Model, own_loss, ragged
from tests.parallel.pipelines.support import job as pipeline_job
from tests.parallel.support import Job, run_steps
from tests.recovery.runs import (
    auto_engine,
    contents_of,
    crash,
    each_in_a_folder,
    flip_last_byte,
    says_on_rank_zero,
    stop,
    tags_in,
    train_until,
)
from tests.support.parity import weights_of
from tests.support.ranks import run_alone
from tests.support.scripts import mlp
from tests.support.setups import SETUPS

EVERY_OTHER = {"save_interval_steps": 2}
OFFLOADED = {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}
VARIANTS = {
    "stage 0": {"stage": 0},
    "stage 1, in lockstep": {"stage": 1, "ranks_may_diverge": False},
    "stage 2, offloaded": {"stage": 2, **OFFLOADED},
    "stage 3, in bf16, accumulating": {"bf16": {"enabled": True}, "gradient_accumulation_steps": 3},
}


def _stops_and_resumes_exactly(options, is_late, folder):
    unbroken = state_of(train(new_engine(**options), 7))
    for number, rank, after in [(signal.SIGTERM, -1, 1), (signal.SIGUSR1, 0, 4)]:
        step = stop(train_until(auto_engine(folder, **options), after), number, rank)
        assert step == after + 1 + is_late
        assert f"auto_step{step}" in tags_in(folder)
    engine = auto_engine(folder, seed=1, **options)
    assert engine.global_steps == step
    assert_identical(state_of(train_until(engine, 7)), unbroken)
    engine.destroy()


@pytest.mark.parametrize(
    ("setup", "names"),
    [
        ("gloo", list(VARIANTS)[1:3]),
        ("sim", list(VARIANTS)[3:]),
        *(pytest.param(setup, list(VARIANTS), marks=pytest.mark.sweep) for setup in SETUPS),
    ],
)
def test_a_signal_to_one_rank_stops_all_and_they_resume_exactly(subtests, tmp_path, setup, names):
    """The simulated device's host runs a step ahead, unless an offloaded update holds it back."""
    scenarios = {
        name: partial(_stops_and_resumes_exactly, options, setup == "sim" and "offl" not in name)
        for name, options in VARIANTS.items()
        if name in names
    }
    each_in_a_folder(subtests, tmp_path, setup, 2, scenarios)


def saves_by_steps_and_prunes_only_its_own(folder):
    engine = train(auto_engine(folder, checkpoint=EVERY_OTHER), 1)
    engine.save_checkpoint(folder, "mine")
    crash(train_until(engine, 7))
    assert tags_in(folder) == ["auto_step4", "auto_step6", "mine"]
    engine = auto_engine(folder, stage=1, checkpoint={"keep_last": 1})
    assert engine.global_steps == 6
    assert_follows_reference(weights_of(train_until(engine, 8)), 8)
    engine.destroy()
    assert tags_in(folder) == ["auto_step8", "mine"]


def saves_by_the_clock(folder):
    crash(train(auto_engine(folder, checkpoint={"save_interval_seconds": 1e-9}), 1))
    assert tags_in(folder) == ["auto_step1"]
    crash(train(auto_engine(folder, checkpoint={"save_interval_seconds": 1e6}), 2))
    assert tags_in(folder) == ["auto_step1"]


def a_finished_run_trains_and_writes_nothing(folder):
    train(auto_engine(folder), 3).destroy()
    before = on_rank_zero(contents_of, folder)
    engine = train_until(auto_engine(folder, seed=1), 3)
    assert_follows_reference(weights_of(engine), 3)
    engine.destroy()
    assert on_rank_zero(contents_of, folder) == before
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def a_damaged_checkpoint_is_passed_over_loudly(folder):
    crash(train(auto_engine(folder, checkpoint=EVERY_OTHER), 4))
    damages = [
        lambda newest: flip_last_byte(next(newest.glob("*rank1-optimizer*"))),
        lambda newest: next(newest.glob("*rank0-model*")).unlink(),
        lambda newest: flip_last_byte(newest / MANIFEST),
        lambda newest: (newest / MANIFEST).unlink(),
        shutil.rmtree,
    ]
    for damage in damages:
        on_rank_zero(damage, folder / "auto_step4")
        with says_on_rank_zero(f"WARNING: cannot resume from {folder}/auto_step4", "at step 2"):
            engine = auto_engine(folder, checkpoint=EVERY_OTHER, seed=1)
        assert_follows_reference(weights_of(train(engine, 2)), 4)
        crash(engine)
    for tag in tags_in(folder):
        on_rank_zero(flip_last_byte, folder / tag / MANIFEST)
    assert "No checkpoint in" in refusal(auto_engine, folder)


def another_models_folder_is_refused_and_untouched(folder):
    crash(train(auto_engine(folder, checkpoint=EVERY_OTHER), 4))
    before = on_rank_zero(contents_of, folder)
    for other in ({"model": mlp()}, {"optimizer": sgd}):
        message = refusal(auto_engine, folder, **other)
        assert "give checkpoint.auto_dir another folder" in message and "load_" not in message
    assert on_rank_zero(contents_of, folder) == before


def a_folder_that_cannot_be_made_is_refused_at_once(folder):
    on_rank_zero(folder.touch)
    assert "checkpoint.auto_dir cannot be" in refusal(auto_engine, folder / "run")


def the_weights_that_a_run_started_from_are_not_loaded_again(folder):
    base, other, run = folder / "base", folder / "other", folder / "run"
    new_engine().save_checkpoint(base, client_state={"name": "base"})
    train(new_engine(), 1).save_checkpoint(other)
    for step in (2, 4):
        engine = auto_engine(run, seed=step)
        assert engine.load_checkpoint(base, load_module_only=True)[1] == {"name": "base"}
        assert_follows_reference(weights_of(train_until(engine, step)), step)
        engine.destroy()
    engine = auto_engine(run)
    assert engine.load_checkpoint(run)[0] == str(run / "auto_step4")
    with says_on_rank_zero("WARNING: load_checkpoint has replaced"):
        engine.load_checkpoint(other)
    assert engine.global_steps == 1
    engine.destroy()


def engines_may_follow_each_other_but_not_take_turns(folder):
    first = train(auto_engine(folder / "first"), 2)
    with pytest.raises(ConfigError, match="Another engine of this program"):
        auto_engine(folder / "first")
    with warns_on_rank_zero("no optimizer"):
        auto_engine(folder / "first", optimizer=None)
    again = auto_engine(folder / "first", model=first.module)
    assert again.global_steps == 2
    second = train(auto_engine(folder / "second"), 2)
    train(again, 1)
    with pytest.raises(ConfigError, match="take turns"):
        train(second, 1)
    second.destroy()
    with warns_on_rank_zero("Another engine trains too"):
        train(again, 1), (plain := train(new_engine(), 1)), train(again, 1)
    again.destroy(), plain.destroy()


def what_would_not_resume_is_warned_of(folder):
    engine = auto_engine(folder, scheduler=None)
    torch.optim.lr_scheduler.StepLR(engine.optimizer, 1)
    with warns_on_rank_zero("Pass it as lr_scheduler="):
        train(engine, 1).destroy()
    size = engine.train_batch_size()
    with warns_on_rank_zero(f"train_batch_size was {size}, and is now {2 * size}"):
        engine = auto_engine(folder, scheduler=None, train_batch_size=2 * size)
    with warns_on_rank_zero("load_state_dict has replaced weights"):
        engine.load_module_state_dict({"module": new_model().state_dict()})
    train(engine, 1).module.extra = torch.nn.Linear(1, 1)
    with says_on_rank_zero("last steps are not saved", "other parameters"):
        engine.destroy()
    assert tags_in(folder) == ["auto_step1"]


def ranks_that_differ_in_the_section_are_refused(folder):
    with pytest.raises(ConfigError, match="save_interval_steps"):
        auto_engine(folder, checkpoint={"save_interval_steps": 1 + dist.get_rank()})


def a_scripts_own_handler_still_runs(folder):
    heard = []
    signal.signal(signal.SIGUSR1, lambda *_: heard.append(True))
    stop(auto_engine(folder), signal.SIGUSR1, rank=dist.get_rank())
    assert heard == [True]


def a_signal_after_the_last_step_is_obeyed_by_destroy(folder):
    engine = train(auto_engine(folder), 1)
    if dist.get_rank():
        signal.raise_signal(signal.SIGUSR1)
    with pytest.raises(SystemExit, match="75"):
        engine.destroy()
    assert tags_in(folder) == ["auto_step1"]


def deciding_adds_no_message_to_a_step(folder):
    def messages(engine):
        channel, transport = (
            engine._sharded.transport.coordinator._channel,
            engine._sharded.transport,
        )
        train(engine, 2)
        reduced, all_reduce, rounds = [], transport.all_reduce, channel._round
        transport.all_reduce = lambda name, *rest: (reduced.append(name), all_reduce(name, *rest))
        train(engine, 2)
        counts = list(reduced), channel._round - rounds
        engine.destroy()
        return counts

    assert messages(auto_engine(folder)) == messages(new_engine())


def test_on_two_ranks(subtests, tmp_path):
    scenarios = [
        saves_by_steps_and_prunes_only_its_own,
        saves_by_the_clock,
        a_finished_run_trains_and_writes_nothing,
        a_damaged_checkpoint_is_passed_over_loudly,
        another_models_folder_is_refused_and_untouched,
        a_folder_that_cannot_be_made_is_refused_at_once,
        the_weights_that_a_run_started_from_are_not_loaded_again,
        engines_may_follow_each_other_but_not_take_turns,
        what_would_not_resume_is_warned_of,
        ranks_that_differ_in_the_section_are_refused,
        deciding_adds_no_message_to_a_step,
        a_signal_after_the_last_step_is_obeyed_by_destroy,
        a_scripts_own_handler_still_runs,
    ]
    each_in_a_folder(subtests, tmp_path, "shm", 2, scenarios)


LAYERS = [
    {"patterns": [r".*\.inner\."], "partition_type": "column"},
    {"patterns": [r".*\.outer\."], "partition_type": "row"},
]
TENSORS = {"tensor_parallel": {"autotp_size": 2, "partition_config": {"layer_specs": LAYERS}}}


def _split_model_resumes(job, folder):
    expected = run_steps(job, job.new_engine(), range(4)).weights
    job = replace(job, config=job.config | {"checkpoint": {"auto_dir": str(folder)}})
    run_steps(job, engine := job.new_engine(), range(1))
    if dist.get_rank():
        signal.raise_signal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="75"):
        run_steps(job, engine, range(1, 4))
    engine = job.new_engine()
    assert engine.global_steps == 2
    assert_identical(run_steps(job, engine, range(2, 4)).weights, expected)
    engine.destroy()


def test_split_models_stop_and_resume(subtests, tmp_path):
    jobs = {
        "pipeline": pipeline_job("1f1b", 2, accumulation=2),
        "tensors": Job(Model, TENSORS, batch=ragged, loss=own_loss),
    }
    scenarios = {name: partial(_split_model_resumes, job) for name, job in jobs.items()}
    each_in_a_folder(subtests, tmp_path, "shm", 2, scenarios)


def _initialize_from(module, folder):
    """As a trainer's own code does."""
    scope = {"__name__": module, "start": partial(auto_engine, folder)}
    with pytest.raises(ConfigError) as caught:
        exec("start()", scope)
    return str(caught.value)


def test_a_trainer_that_counts_its_own_steps_is_refused(tmp_path):
    assert "resume_from_checkpoint" in run_alone(_initialize_from, "transformers.trainer", tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("section", "complaint"),
    [
        ({"save_interval_steps": 5}, "without checkpoint.auto_dir"),
        ({"snapshots": True}, "without checkpoint.auto_dir"),
        ({"auto_dir": "run", "snapshot_interval_steps": 5}, "without checkpoint.snapshots"),
        ({"auto_dir": "run", "save_interval_seconds": 0}, "greater than 0"),
    ],
)
def test_a_key_that_could_have_no_effect_is_refused(section, complaint):
    with pytest.raises(ConfigError, match=complaint):
        parse_config({"train_batch_size": 1, "checkpoint": section})


@pytest.mark.parametrize("cost", [0.5, 1, 2])
def test_the_default_interval_loses_the_least_time(cost):
    between_failures = 4 * 3600

    def lost(interval):
        return cost / interval + interval / 2 / between_failures

    best = seconds_between_saves(between_failures, cost)
    assert lost(best) < min(lost(0.9 * best), lost(1.1 * best))


@pytest.mark.parametrize("cost", [1e-4, 0.3, 30, 3000])
def test_the_default_intervals_cost_under_three_percent(cost):
    section = {"auto_dir": "run", "snapshots": True, "hours_between_failures": 0.01}
    settings = parse_config({"train_batch_size": 1, "checkpoint": section}).checkpoint
    intervals = Interval.of_saves(settings), Interval.of_snapshots(settings)
    assert sum(cost / interval.suited_to(cost) for interval in intervals) < 0.03
