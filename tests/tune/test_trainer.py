"""`anyzero tune` on scripts for transformers' Trainer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from anyzero.compat.standing_in import environment_for_commands
from benchmarks.warm_start import serving
from tests.launch.support import free_port

JOB = str(Path(__file__).with_name("trainer_job.py"))
CONFIG = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_optimization": {"stage": 0},
    "autotuning": {
        "start_profile_step": 2,
        "end_profile_step": 2,
        "min_train_micro_batch_size_per_gpu": 2,
        "max_train_micro_batch_size_per_gpu": 2,
    },
}


@pytest.mark.sweep
def test_the_trainers_flags_and_the_mesh_are_tuned(tune, folder, monkeypatch):
    for name, value in environment_for_commands(os.environ).items():
        monkeypatch.setenv(name, value)
    Path("ds.json").write_text(json.dumps(CONFIG))
    flags = "--output_dir out --use_cpu --deepspeed=ds.json --per_device_train_batch_size 1 "
    flags += "--gradient_accumulation_steps 2 --save_steps 1 --max_steps 2"
    with serving("transformers.trainer", "transformers.models.llama.modeling_llama") as warm:
        keep = "--keep", "stage,offload,recomputation"
        output, trials = tune("--exhaustive", *keep, *warm, "2", JOB, *flags.split())
        assert {trial["ending"] for trial in trials} == {"measured"}, output
        ran = {(t["layout"]["tp"], t["micro_batch"], t["accumulation"]) for t in trials}
        assert ran == {(1, 1, 2), (1, 2, 1), (2, 2, 2)}
        assert list(folder.glob("out/*")) == [] and not Path("finished").exists()
        written = json.loads(Path("autotuning_results/ds_config_optimal.json").read_text())
        assert written["gradient_clipping"] == written["train_batch_size"] == "auto"
        subprocess.run(
            Path("autotuning_results/cmd_optimal.txt").read_text(), shell=True, check=True
        )
    assert Path("finished").read_text().startswith("(4, ") and Path("out/checkpoint-2").is_dir()


@pytest.mark.sweep
def test_a_dict_is_changed_before_transformers_reads_it(tune, folder):
    anyzero = sys.executable, "-m", "anyzero"
    launch = "launch", "-H", "", "--no_local_rank", "--master_port", str(free_port())
    keep = "--keep", "offload,recomputation,mesh"
    job = *anyzero, "as-deepspeed", *anyzero, *launch, "--num_gpus", "2", JOB
    output, trials = tune("--exhaustive", *keep, *job)
    assert "the micro-batch, because it is the Trainer's argument" in output
    assert [(t["layout"]["stage"], t["ending"]) for t in trials] == [
        (stage, "measured") for stage in (2, 0, 1, 3)
    ]
    assert "sees stage 3: True" in Path("autotuning_exps/trial-4.log").read_text()
    assert list(folder.glob("out/*")) == []
