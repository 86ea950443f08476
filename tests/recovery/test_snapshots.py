"""Snapshots: what a restart takes, after a worker or a host is lost, and what is left behind.

A host here is a folder of its own, as `anyzero launch` gives each. The copies pass over loopback.
"""

import fcntl
import os
import shutil
import signal
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch.distributed as dist

from anyzero.checkpoint.auto.snapshots import peers, state_file
from anyzero.checkpoint.format.reader import Reader
from anyzero.errors import AnyzeroError
from anyzero.runtime.fp16.onebit.adam import OnebitAdam
from anyzero.runtime.fp16.onebit.zoadam import ZeroOneAdam
from tests.checkpoint.models import ADAMW, two_groups
from tests.checkpoint.support import (
    assert_follows_reference,
    assert_identical,
    nadam,
    new_engine,
    on_rank_zero,
    refusal,
    state_of,
    train,
)
from tests.offload.support import tiers
from tests.parallel.pipelines.support import job as pipeline_job
from tests.parallel.support import run_steps
from tests.recovery.runs import (
    auto_engine,
    crash,
    each_in_a_folder,
    flip_last_byte,
    says_on_rank_zero,
    stop,
    tags_in,
    train_until,
    wait_for_snapshot,
)
from tests.support.parity import weights_of
from tests.support.ranks import run_ranks
from tests.support.scripts import mlp

EACH_STEP = {"snapshots": True, "snapshot_interval_steps": 1, "save_interval_seconds": 1e6}


def start(folder, hosts="ab", run="run", checkpoint=(), **options):
    """`hosts` has a letter for each rank."""
    memory = folder / hosts[dist.get_rank()]
    memory.mkdir(parents=True, exist_ok=True)
    os.environ["ANYZERO_JOB_FOLDER"] = str(memory)
    return auto_engine(folder / run, checkpoint=EACH_STEP | dict(checkpoint), **options)


def snapshots_on(host):
    """By step."""
    found = (path.parent for path in host.glob("*/*/summary.json"))
    return {Reader.open(path).manifest.counters.global_steps: path for path in found}


def _resumes_exactly(options, folder):
    unbroken = state_of(train(new_engine(**options), 6))
    crash(train(start(folder, **options), 4))
    with says_on_rank_zero("from the snapshot of step 4"):
        engine = start(folder, seed=1, **options)
    assert_identical(state_of(train_until(engine, 6)), unbroken)
    engine.destroy()


def two_are_kept_in_the_same_pages_and_each_host_has_a_copy(folder):
    engine, inodes = start(folder), []
    for _ in range(4):
        train(engine, 1)
        wait_for_snapshot()
        newest = snapshots_on(folder / "a")[engine.global_steps]
        inodes.append([(newest / f"rank{rank}.safetensors").stat().st_ino for rank in (0, 1)])
    assert inodes[:2] == inodes[2:] and inodes[0] != inodes[1]
    for host in "ab":
        assert sorted(kept := snapshots_on(folder / host)) == [3, 4]
        assert not any(
            problem for path in kept.values() for problem in Reader.open(path).problems()
        )
    dist.barrier()
    engine.destroy()


def _state_files(folder):
    return sorted(folder.glob("[ab]/*/*/rank?.safetensors"))


def a_restart_takes_over_the_pages_and_spares_what_it_resumed(folder):
    crash(train(start(folder), 2))
    with ExitStack() as held:  # open, so that no new file can get the number of an old one
        files = [held.enter_context(path.open("rb")) for path in _state_files(folder)]
        inodes = {os.fstat(file.fileno()).st_ino for file in files}
        resumed = snapshots_on(folder / "a")[2] / "rank0.safetensors"
        kept, content = held.enter_context(resumed.open("rb")), resumed.read_bytes()
        crash(start(folder))  # the pages last through a restart that takes no snapshot
        engine = train(start(folder, seed=1), 1)
        wait_for_snapshot()
        assert kept.read() == content
        train(engine, 1)
        crash(engine)
        assert {path.stat().st_ino for path in _state_files(folder)} == inodes
    assert len(inodes) == 8 and not list(folder.glob("*/*/spare"))
    crash(engine := start(folder, seed=2))
    assert engine.global_steps == 4


def pages_that_an_earlier_worker_still_maps_are_left_to_it(folder):
    crash(train(start(folder, "aa"), 2))
    with (snapshots_on(folder / "a")[1] / f"rank{dist.get_rank()}.safetensors").open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        content = file.read()
        crash(train(start(folder, "aa"), 1))
        assert os.pread(file.fileno(), len(content), 0) == content
    engine = start(folder, "aa", seed=1)
    assert_follows_reference(weights_of(engine), 3)
    crash(engine)


def the_newest_is_taken_be_it_a_snapshot_or_a_checkpoint(folder):
    intervals = {"snapshot_interval_steps": 2, "save_interval_steps": 3}
    for trained, resumed in [(3, 3), (5, 4)]:
        crash(train_until(start(folder, checkpoint=intervals), trained))
        engine = start(folder, checkpoint=intervals, seed=1)
        assert engine.global_steps == resumed
        assert_follows_reference(weights_of(engine), resumed)
        crash(engine)


def a_damaged_one_gives_way_to_the_one_before(folder):
    crash(train(start(folder, "aa"), 3))
    on_rank_zero(lambda: flip_last_byte(snapshots_on(folder / "a")[3] / "rank1.safetensors"))
    with says_on_rank_zero("WARNING: cannot resume from the snapshot of step 3", "at step 2"):
        engine = start(folder, "aa", seed=1)
    assert_follows_reference(weights_of(engine), 2)
    crash(engine)


def another_runs_are_never_taken(folder):
    crash(train(start(folder, checkpoint={"save_interval_steps": 2}), 3))
    on_rank_zero(shutil.copytree, folder / "run", folder / "copy")
    for run, step in [("other", 0), ("copy", 2)]:
        crash(engine := start(folder, run=run))
        assert engine.global_steps == step
    assert "cannot resume from the snapshot of step 3" in refusal(start, folder, model=mlp())
    assert sorted(snapshots_on(folder / "a")) == [2, 3]
    on_rank_zero(shutil.rmtree, folder / "run")
    crash(engine := start(folder))
    assert engine.global_steps == 0 and not snapshots_on(folder / "a")


def removing_the_newest_checkpoint_goes_back_to_before_it(folder):
    engine = train(start(folder, checkpoint={"save_interval_steps": 3}), 6)
    engine.wait_for_checkpoint()
    crash(train(engine, 2))
    on_rank_zero(shutil.rmtree, folder / "run/auto_step6")
    crash(engine := start(folder))
    assert engine.global_steps == 3


def a_run_that_ends_or_is_stopped_leaves_none(folder):
    def left():
        return on_rank_zero(lambda: [*folder.glob("[ab]/*")])

    assert stop(train(start(folder), 1)) == 2 and not left()
    crash(train(start(folder), 1))
    assert left()
    start(folder).destroy()  # what it has from the snapshot is not on the disk yet
    assert not left() and tags_in(folder / "run") == ["auto_step2", "auto_step3"]


def too_little_memory_is_an_error_on_every_rank(folder):
    engine = start(folder)
    small = shutil.disk_usage(folder)._replace(free=1000 if dist.get_rank() else 1 << 40)
    with mock.patch("shutil.disk_usage", return_value=small):
        message = refusal(train, engine, 1)
    assert f"in {folder / 'b'}, which has room for 1.0 kB" in message and "--shm-size" in message
    engine.destroy()
    assert tags_in(folder / "run") == ["auto_step1"]


def a_copy_that_fails_is_an_error_and_spoils_no_earlier_snapshot(folder):
    engine = train(start(folder), 2)
    wait_for_snapshot()
    with mock.patch.object(peers, "send_copies", side_effect=OSError("The network is down")):
        assert "The network is down" in refusal(train, engine, 2)
    crash(engine)
    crash(engine := start(folder))
    assert engine.global_steps == 2


def by_default_the_first_comes_at_once(folder):
    crash(train(start(folder, checkpoint={"snapshot_interval_steps": None}), 1))
    assert list(snapshots_on(folder / "a")) == [1]


def a_pipeline_resumes_from_the_copy_of_a_lost_stage(folder):
    plain = pipeline_job("1f1b", 2, accumulation=2)
    expected = run_steps(plain, plain.new_engine(), range(3)).weights
    section = {"auto_dir": str(folder / "run"), **EACH_STEP}
    job = pipeline_job("1f1b", 2, accumulation=2, config={"checkpoint": section})
    for hosts, steps in [("ab", range(2)), ("ac", range(2, 3))]:
        (memory := folder / hosts[dist.get_rank()]).mkdir(parents=True, exist_ok=True)
        os.environ["ANYZERO_JOB_FOLDER"] = str(memory)
        weights = run_steps(job, engine := job.new_engine(), steps).weights
        crash(engine)
    assert_identical(weights, expected)


def test_on_two_hosts(subtests, tmp_path):
    scenarios = [
        two_are_kept_in_the_same_pages_and_each_host_has_a_copy,
        a_restart_takes_over_the_pages_and_spares_what_it_resumed,
        pages_that_an_earlier_worker_still_maps_are_left_to_it,
        the_newest_is_taken_be_it_a_snapshot_or_a_checkpoint,
        a_damaged_one_gives_way_to_the_one_before,
        another_runs_are_never_taken,
        removing_the_newest_checkpoint_goes_back_to_before_it,
        a_run_that_ends_or_is_stopped_leaves_none,
        too_little_memory_is_an_error_on_every_rank,
        a_copy_that_fails_is_an_error_and_spoils_no_earlier_snapshot,
        by_default_the_first_comes_at_once,
        a_pipeline_resumes_from_the_copy_of_a_lost_stage,
    ]
    each_in_a_folder(subtests, tmp_path, "shm", 2, scenarios)


def test_a_device_resumes_exactly(subtests, tmp_path):
    offloaded = {"offload_optimizer": {"device": "cpu"}}
    scenarios = {
        "stage 3 in bf16": partial(_resumes_exactly, {"bf16": {"enabled": True}}),
        "offloaded": partial(_resumes_exactly, {"stage": 2, "zero_optimization": offloaded}),
    }
    each_in_a_folder(subtests, tmp_path, "sim", 2, scenarios)


def _one_bit(model):
    return OnebitAdam(two_groups(model), **ADAMW, freeze_step=2)


def _with_local_steps(model):
    return ZeroOneAdam(two_groups(model), **ADAMW, var_freeze_step=1, local_step_scaler=1)


@pytest.mark.sweep
def test_every_kind_of_state_resumes_exactly(subtests, tmp_path):
    bf16 = {"enabled": True}
    quantised = {"zero_quantized_weights": True, "zero_quantized_gradients": True}
    kinds = {
        "stage 0": {"stage": 0},
        "lockstep": {"ranks_may_diverge": False},
        "fp16 that overflows": {"fp16": {"enabled": True, "initial_scale_power": 19}},
        "in files": {"zero_optimization": tiers("nvme", "nvme", tmp_path)},
        "an unfused optimizer": {"optimizer": nadam},
        "8-bit moments": {
            "bf16": bf16 | {"bf16_master_weights_and_grads": True},
            "data_types": {"optimizer_state_dtype": "fp8"},
        },
        "errors fed back": {
            "bf16": bf16,
            "zero_optimization": quantised | {"zeropp_loco_param": {"err_beta": 0.8}},
        },
        "quantised frozen weights": {
            "zero_optimization": {"zero_quantized_nontrainable_weights": True}
        },
        "1-bit errors": {"stage": 0, "optimizer": _one_bit},
        "local steps": {"stage": 0, "optimizer": _with_local_steps},
    }
    scenarios = {name: partial(_resumes_exactly, options) for name, options in kinds.items()}
    each_in_a_folder(subtests, tmp_path, "shm", 2, scenarios)


def _die_in_a_snapshot(folder):
    """The last rank is killed when it has overwritten the older of its two snapshots."""
    engine, fill = train(start(folder, "abc"), 3), state_file.StateFile.fill

    def fill_and_die(*arguments):
        fill(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == 2:
        state_file.StateFile.fill = fill_and_die
    with pytest.raises(AnyzeroError):
        try:
            train(engine, 1)
        finally:
            engine.destroy()


def _go_on(folder, hosts, stage, until):
    engine = start(folder, hosts, stage=stage, seed=1)
    resumed = engine.global_steps
    weights = weights_of(train_until(engine, until))
    crash(engine)
    return resumed, weights


def test_a_run_goes_on_without_a_lost_host_and_with_a_new_one(tmp_path):
    run_ranks(3, _die_in_a_snapshot, tmp_path, may_die=[2])
    shutil.rmtree(tmp_path / "c")
    for hosts, stage, first, last in [("ba", 1, 3, 5), ("daa", 3, 5, 6)]:
        for resumed, weights in run_ranks(len(hosts), _go_on, tmp_path, hosts, stage, last):
            assert resumed == first
            assert_follows_reference(weights, last)
    assert not list(tmp_path.glob("run/auto_step*"))


def _lose_two_of_three_hosts(folder):
    crash(train(start(folder, "abc", checkpoint={"save_interval_steps": 2}), 3))
    with says_on_rank_zero("cannot resume from the snapshot of step 3", "No host", "at step 2"):
        crash(start(folder, "ade"))


def test_a_snapshot_with_a_lost_file_gives_way_to_the_checkpoint(tmp_path):
    run_ranks(3, _lose_two_of_three_hosts, tmp_path)
