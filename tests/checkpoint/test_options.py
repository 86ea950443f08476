"""Pruning, saving in the background, and a disk for each host."""

import os
import random
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from anyzero.checkpoint.format import locks
from anyzero.checkpoint.save import background
from anyzero.mesh import store_channel
from tests.checkpoint.faults import disk_full, file_calls, kill
from tests.checkpoint.models import batch, new_model
from tests.checkpoint.support import (
    MANIFEST,
    assert_follows_reference,
    assert_identical,
    flip,
    new_engine,
    on_rank_zero,
    refusal,
    train,
    warns_on_rank_zero,
)
from tests.cli.commands import invoke
from tests.support.parity import weights_of
from tests.support.ranks import LOOPBACK, run_alone, run_ranks

BACKGROUND = {"checkpoint": {"background": True}}


def prune(folder):
    root, plain = folder / "run", new_engine()
    plain.save_checkpoint(folder, "outside")
    for tag in ("shared", "unreadable", "copying", "whole"):
        plain.save_checkpoint(root, tag)
    new_engine(model=new_model(depth=1)).save_checkpoint(root, "other model")
    (root / "link").symlink_to(folder / "outside")
    (root / "global_step0").mkdir()
    flip(root / "unreadable" / MANIFEST, -9)
    (root / "copying" / MANIFEST).unlink()
    theirs = ["shared/model.safetensors", "shared/anyzero-notes.tmp", "global_step0/a.pt", "a.json"]
    for name in theirs:
        (root / name).touch()
    kept = {p for p in folder.glob("**/*") if p.parent.name not in ("shared", "whole")}
    kept = kept - {root / "whole"} | {root / name for name in theirs}

    engine = new_engine(checkpoint={"keep_last": 2})
    for tag, save_latest, expected in [
        ("9", True, {"9"}),
        ("10", True, {"9", "10"}),
        ("9", True, {"9", "10"}),
        ("11", False, {"9", "11"}),
        ("12", False, {"9", "11", "12"}),
        ("13", True, {"12", "13"}),
    ]:
        engine.save_checkpoint(root, tag, save_latest=save_latest)
        assert {path.name for path in root.glob("[0-9]*")} == expected
    assert {p for p in folder.glob("**/*") if not {"12", "13"} & {p.name, p.parent.name}} == kept


def test_pruning_removes_only_this_models_older_checkpoints(tmp_path):
    run_alone(prune, tmp_path)


def prune_past_damage(root):
    engine = new_engine(checkpoint={"keep_last": 2})
    engine.save_checkpoint(root, "good")
    for tag, damage in ("short", lambda path: os.truncate(path, 100)), ("lacking", Path.unlink):
        engine.save_checkpoint(root, tag)
        damage(next((root / tag).glob("*.safetensors")))
    with warns_on_rank_zero(f"keep_last does not count {root / 'lacking'}"):
        engine.save_checkpoint(root, "new")
    assert engine.load_checkpoint(root, "good")[0]
    engine.save_checkpoint(root, "newer")
    assert {path.name for path in root.iterdir() if path.is_dir()} == {"new", "newer"}


def test_a_damaged_checkpoint_does_not_push_out_a_whole_one(tmp_path):
    run_alone(prune_past_damage, tmp_path)


def prune_beside_a_link(root):
    engine = new_engine(checkpoint={"keep_last": 1})
    engine.save_checkpoint(root, "old")
    (root / "best").symlink_to("old")
    (root / "latest").write_text("best")
    engine.save_checkpoint(root, "new", save_latest=False)
    assert engine.load_checkpoint(root)[0]


def test_pruning_spares_the_checkpoint_that_latest_names_through_a_link(tmp_path):
    run_alone(prune_beside_a_link, tmp_path)


def save_beside_another_job(folder):
    engine, other, generation = new_engine(), folder / "other", "0" * 16
    other.mkdir()
    with locks.lock(other, generation):
        (other / f"anyzero-{generation}-rank0-model0.safetensors").touch()
        engine.save_checkpoint(folder)
        assert len(list(other.iterdir())) == 2
    engine.save_checkpoint(folder)
    assert not other.exists()


def test_a_save_that_is_under_way_is_not_taken_for_leftovers(tmp_path):
    run_alone(save_beside_another_job, tmp_path)


def train_while_saving(folder):
    engine, client, go_on = train(new_engine(**BACKGROUND), 2), {"seen": [1]}, threading.Event()
    with file_calls(0, go_on.wait):
        engine.save_checkpoint(folder, client_state=client)
        client["seen"].append(2)
        train(engine, 2)
        assert not (folder / "latest").exists()
        dist.barrier()
        go_on.set()
        resumed = new_engine(1, seed=1)
        assert resumed.load_checkpoint(folder)[1] == {"seen": [1]}
    assert resumed.module.counter.calls == 2
    assert_follows_reference(weights_of(train(resumed, 1)), 3)

    for call in (lambda: engine(batch(0)), lambda: engine.save_checkpoint(folder), engine.destroy):
        with file_calls(3 if dist.get_rank() else None, disk_full):
            engine.save_checkpoint(folder)
            background.join_all()
        assert "background failed" in (message := refusal(call))
        assert "On rank 1: [Errno 28]" in message
    assert [path.name for path in folder.glob("global*")] == ["global_step2"]
    train(engine, 1).save_checkpoint(folder)
    engine.destroy()
    assert (folder / "latest").read_text() == "global_step5"


def test_a_background_save_holds_the_state_of_its_moment_and_reports_its_failure(tmp_path):
    run_ranks(2, train_while_saving, tmp_path)


def save_less_than_there_are_ranks(folder):
    model = torch.nn.Linear(1, 1, bias=False)
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    engine = new_engine(0, model, optimizer=None, **BACKGROUND)
    engine.save_checkpoint(folder)
    assert engine.load_checkpoint(folder)[0]


def test_a_rank_may_have_nothing_to_write(tmp_path):
    run_ranks(2, save_less_than_there_are_ranks, tmp_path)
    assert len(list(tmp_path.glob("*/*.safetensors"))) == 1


def lose_a_rank_while_saving(folder):
    store_channel.SILENCE_SECONDS = 3
    engine, all_have_started = new_engine(**BACKGROUND), threading.Event()
    with file_calls(2 if dist.get_rank() else None, lambda: all_have_started.wait() and kill()):
        engine.save_checkpoint(folder)
        dist.barrier()
        all_have_started.set()
        return refusal(engine.wait_for_checkpoint)


def test_a_background_save_does_not_wait_for_a_dead_rank(tmp_path):
    assert "Rank 1 died" in run_ranks(2, lose_a_rank_while_saving, tmp_path, may_die=[1])[0]


EXITING = """
import sys, time, torch
from tests.checkpoint.faults import file_calls
from tests.checkpoint.support import new_engine

slow_disk = file_calls(0, lambda: time.sleep(1))
slow_disk.__enter__()
for folder in sys.argv[1:]:
    new_engine(optimizer=None, checkpoint={"background": True}).save_checkpoint(folder)
torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize("can_write", [True, False])
def test_exit_waits_for_a_background_save_and_fails_if_it_does(tmp_path, can_write):
    (tmp_path / "file").touch()
    done = subprocess.run(
        [sys.executable, "-c", EXITING, tmp_path if can_write else tmp_path / "file"],
        cwd=Path(__file__).parents[2],
        env=os.environ | LOOPBACK | {"DS_ACCELERATOR": "cpu"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == (not can_write), done.stderr
    assert ("background failed" in done.stderr) != can_write
    assert invoke("checkpoint", "verify", tmp_path).exit_code == (not can_write)


def save_on_two_hosts(folder):
    """Ranks 0 and 1 share a host, and rank 2 has another."""
    own = folder / f"host{dist.get_rank() // 2}"
    for stage in (0, 3):
        config = {"checkpoint": {"use_node_local_storage": True, "keep_last": 1}}
        config["checkpoint"]["background"] = stage == 0
        engine, resumed = new_engine(stage, **config), new_engine(stage, seed=1, **config)
        train(engine, 1).save_checkpoint(own, "same")
        train(engine, 1).save_checkpoint(own, "same", {"rank": dist.get_rank()})
        assert resumed.load_checkpoint(own)[1] == {"rank": dist.get_rank()}
        assert_identical(weights_of(train(resumed, 1)), weights_of(train(engine, 1)))

    # The second host fails after the first has committed, so its own manifest is behind.
    with file_calls() as calls:
        engine.save_checkpoint(own, "same")
    commit = [kind for kind, _ in calls].index("rename") if dist.get_rank() == 2 else None
    with file_calls(commit, disk_full):
        refusal(train(engine, 1).save_checkpoint, own, "same")
    resumed.load_checkpoint(own)
    assert_identical(weights_of(resumed), weights_of(engine))
    engine.save_checkpoint(own)
    assert (
        on_rank_zero(lambda: [p.name for p in folder.glob("*/*/") if p.is_dir()])
        == ["global_step4"] * 2
    )
    assert "each host's own disk" in refusal(new_engine(0).load_checkpoint, own)


def resume_alone(folder):
    engine = new_engine(seed=1)
    engine.load_checkpoint(folder)
    return weights_of(train(engine, 1))


def test_each_host_may_have_its_own_disk(tmp_path):
    run_ranks(3, save_on_two_hosts, tmp_path)
    assert "which has 2 of its 6 files" in invoke("checkpoint", "verify", tmp_path / "host1").output
    shutil.copytree(tmp_path / "host1", tmp_path / "host0", dirs_exist_ok=True)
    assert_follows_reference(run_alone(resume_alone, tmp_path / "host0"), 5)
