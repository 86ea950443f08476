"""Checkpoints of DeepSpeed's become ours, and none of their code runs."""

import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from anyzero.utils import zero_to_fp32
from tests.checkpoint.deepspeed_job import CASES, STEPS
from tests.checkpoint.support import (
    assert_follows_reference,
    assert_identical,
    flip,
    new_engine,
    train,
)
from tests.cli.commands import invoke
from tests.support.parity import weights_of
from tests.support.peer import run_deepspeed
from tests.support.ranks import run_ranks

REPOSITORY = Path(__file__).parents[2]
MODEL, OPTIMIZER = "mp_rank_00_model_states.pt", "zero_pp_rank_{}_mp_rank_00_optim_states.pt"


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def imitation(tmp_path):
    return write_imitation(tmp_path)


def write_imitation(parent):
    """Stage 2 on two ranks, with only the keys that matter. The real thing is tested below."""
    folder = parent / "theirs/step1"
    folder.mkdir(parents=True)
    (folder.parent / "latest").write_text("step1")
    client = {
        "loss": np.float32(0.5),
        "seen": {1},
        "id": b"\xff",
        "hook": [Touches(folder / "ran")],
    }
    model = {
        "module": {"weight": torch.zeros(2, 3), "frozen": torch.ones(2), "count": torch.tensor(3)},
        "buffer_names": ["count"],
        "lr_scheduler": {"gamma": 0.8, "base_lrs": [1.0], "last_epoch": 1, "_last_lr": [0.5]},
        "param_shapes": [{"weight": torch.Size([2, 3])}],
        **{"global_steps": 1, "skipped_steps": 0, "dp_world_size": 2},
    }
    torch.save(model | client, folder / MODEL)
    for rank, master in enumerate(torch.arange(6.0).split(4)):
        state = {"single_partition_of_fp32_groups": [master], "base_optimizer_state": [{}]}
        torch.save({"optimizer_state_dict": state}, folder / OPTIMIZER.format(rank))
    return folder


def test_objects_are_left_out_by_name_and_never_made(imitation, tmp_path):
    done = invoke("checkpoint", "import", imitation.parent, tmp_path / "ours")
    assert "client_state['hook'] is left out" in done.output
    assert not (imitation / "ran").exists()
    state = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(tmp_path / "ours")
    weight = torch.arange(6.0).view(2, 3)
    assert_identical(state, {"weight": weight, "frozen": torch.ones(2), "count": torch.tensor(3)})
    client = torch.load(zero_to_fp32.get_model_state_file(tmp_path / "ours", 2), weights_only=False)
    assert client == {"loss": 0.5, "seen": {1}, "id": b"\xff"}


def load_with_an_empty_group(folder):
    def groups(model):
        return torch.optim.AdamW([{"params": [], "lr": 0.25}, {"params": [model.weight]}])

    engine = new_engine(2, torch.nn.Linear(3, 2, bias=False), groups)
    engine.load_checkpoint(folder, load_module_strict=False)
    return engine.get_lr()


def test_a_script_may_have_the_empty_group_that_deepspeed_dropped(imitation, tmp_path):
    invoke("checkpoint", "import", imitation.parent, tmp_path / "ours")
    assert run_ranks(1, load_with_an_empty_group, tmp_path / "ours") == [[0.25, 0.5]]


def as_torchscript(folder):
    with zipfile.ZipFile(folder / MODEL, "a") as archive:
        archive.writestr("archive/constants.pkl", b"")


def flip_a_weight(folder):
    path = folder / OPTIMIZER.format(1)
    flip(path, path.read_bytes().index(np.float32([4, 5]).tobytes()))


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda folder: (folder / OPTIMIZER.format(1)).unlink(), OPTIMIZER.format(1)),
        (lambda folder: (folder / OPTIMIZER.format(0)).unlink(), OPTIMIZER.format(0)),
        (lambda folder: (folder / MODEL).unlink(), "model_states.pt"),
        (lambda folder: os.truncate(folder / MODEL, 900), MODEL),
        (flip_a_weight, OPTIMIZER.format(1)),
        (as_torchscript, "TorchScript"),
        (lambda folder: torch.save({"dp_world_size": 2}, folder / MODEL), "buffer_names"),
        (lambda folder: (folder / "mp_rank_01_model_states.pt").touch(), "parallelism"),
        (lambda f: shutil.copy(f / OPTIMIZER.format(1), f / OPTIMIZER.format(2)), "another save"),
    ],
)
def test_a_damaged_or_unsupported_source_is_refused(imitation, tmp_path, damage, expected):
    damage(imitation)
    done = invoke("checkpoint", "import", imitation.parent, tmp_path / "ours")
    assert done.exit_code == 1
    assert expected in done.output
    assert not (tmp_path / "ours").exists()


def train_on(folder):
    results = {}
    for index, (name, config) in enumerate(CASES.items()):
        precision = {key: config[key] for key in ("bf16", "fp16") if key in config}
        engine = new_engine(1 + index % 3, seed=1, **precision)
        _, client = engine.load_checkpoint(folder / f"{name}-ours")
        assert (client, engine.global_steps) == ({"epoch": 7}, STEPS)
        assert engine.module.counter.calls == STEPS
        if "round-robin" not in name:  # there, DeepSpeed's own getter mixes parameters up
            masters = torch.load(folder / f"{name}.pt")
            assert_identical({n: w for n, w in weights_of(engine).items() if n in masters}, masters)
        results[name] = weights_of(train(engine, 3))
        assert engine.optimizer.loss_scale == (32 if "fp16" in name else 1)  # the window has passed
    return results


@pytest.mark.peer
def test_deepspeeds_own_checkpoints_train_on_at_three_ranks(tmp_path):
    run_deepspeed("tests.checkpoint.deepspeed_job", 2, tmp_path)
    for name in CASES:
        done = invoke("checkpoint", "import", tmp_path / name, tmp_path / f"{name}-ours")
        assert done.exit_code == 0, done.output
    for name, weights in run_ranks(3, train_on, tmp_path, timeout=600)[0].items():
        tolerance = 5e-2 if "16" in name else 2e-4
        assert_follows_reference(weights, STEPS + 3, tolerance=tolerance, label=name)
