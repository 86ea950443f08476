"""`anyzero tune` on real scripts. Which trial is fastest is asserted only where a script pauses."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.commands import invoke
from tests.launch.support import free_port, survivors, wait_until

JOB = str(Path(__file__).with_name("job.py"))
CHOICES = {"stage", "offload", "micro-batch", "recomputation", "mesh"}
CONFIG = {
    "train_batch_size": 8,
    "train_micro_batch_size_per_gpu": 1,
    "optimizer": {"type": "AdamW"},
    "zero_optimization": {"stage": 2},
    "autotuning": {"start_profile_step": 2, "end_profile_step": 2},
}
RESULT = Path("autotuning_results/ds_config_optimal.json")


def only(*choices):
    return "--keep", ",".join(CHOICES - set(choices))


def config_file(name="config.json", **changes):
    Path(name).write_text(json.dumps(CONFIG | changes))
    return "--config", name


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_the_result_keeps_the_global_batch_and_runs(tune, warm, folder):
    name = "it's $HOME.json"
    job = *warm, "2", JOB, *config_file(name), "--pause", "0.3"
    output, trials = tune("--exhaustive", *only("micro-batch"), *job)
    batches = sorted((trial["micro_batch"], trial["accumulation"]) for trial in trials)
    assert batches == [(1, 4), (2, 2), (4, 1)]
    (best,) = (trial for trial in trials if trial["is_best"])
    size = best["micro_batch"]
    assert size > 1 and f"micro-batches of {size}" in output
    assert json.loads(RESULT.read_text()) == CONFIG | {"train_micro_batch_size_per_gpu": size}
    assert json.loads(Path(name).read_text()) == CONFIG
    assert not Path("finished.json").exists() and not list(folder.glob(".anyzero-tune-*"))
    command = Path("autotuning_results/cmd_optimal.txt").read_text().replace("0.3", "0")
    subprocess.run(command, shell=True, check=True)
    assert json.loads(Path("finished.json").read_text())["batch"] == [8, size, 4 // size]


def test_trials_leave_the_files_of_the_job_alone(tune, warm, folder):
    names = "old/weights last.pt best.pt model.safetensors latest losses.csv"
    for name in names.split():
        (path := folder / "job/saved" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    (folder / "job/saved/link").symlink_to("old")
    config = CONFIG | {
        "checkpoint": {"auto_dir": "run", "save_interval_steps": 1},
        "csv_monitor": {"enabled": True, "output_path": "monitor"},
    }
    before = contents(folder / "job")
    in_job = "sh", "-c", 'cd job && exec "$@"', "sh"
    job = *in_job, *warm, "2", JOB, "--saves", "--dict", json.dumps(config)
    output, trials = tune("--exhaustive", *only("recomputation"), *job)
    assert [(t["recompute"], t["ending"]) for t in trials] == [
        (False, "measured"),
        (True, "measured"),
    ]
    assert contents(folder / "job") == before
    assert (folder / "job/saved/link").readlink() == Path("old")
    assert json.loads(RESULT.read_text()).items() >= config.items()
    assert "Have the script use it as its config" in output

    _, trials = tune("--trials", "1", *job, "--dies-after-saving", status=1)
    assert [trial["ending"] for trial in trials] == ["out of host memory"]
    assert contents(folder / "job") == before


def test_fewer_bits_limit_the_candidates(tune, warm):
    keys = {
        "train_batch_size": 64,
        "train_micro_batch_size_per_gpu": 64,
        "bf16": {"enabled": True, "bf16_master_weights_and_grads": True},
        "zero_optimization": {"stage": 3, "zero_quantized_weights": True},
    }
    output, trials = tune("--trials", "1", *warm, "1", JOB, *config_file(**keys))
    assert "the stage, because it decides what the quantised collectives round" in output
    # With and without recomputation, micro-batches of 2 to 64. Those of 1 would be too many.
    assert "12 candidates" in output and trials[0]["ending"] == "measured"


def test_a_job_whose_steps_grow_is_refused(tune, warm):
    schedule = {"total_curriculum_step": 100, "difficulty_step": 8}
    curriculum = {"enabled": True, "min_difficulty": 8, "max_difficulty": 64}
    curriculum |= {"curriculum_type": "seqlen", "schedule_type": "fixed_linear"}
    curriculum |= {"schedule_config": schedule}
    output, _ = tune(*warm, "1", JOB, *config_file(curriculum_learning=curriculum), status=1)
    assert "With curriculum_learning, the first steps are the smallest" in output


def test_settings_that_the_script_ignores_are_noticed_and_kept(tune, warm):
    job = *warm, "2", JOB, *config_file(), "--batch", "1", "--stage=2", "--pause", "0.05"
    output, trials = tune("--exhaustive", *only("stage", "micro-batch"), *job)
    assert [trial["ending"] for trial in trials] == ["measured", "ignored", "ignored"]
    assert "an input of [1, 8] for a micro-batch of 4" in output
    assert "the stage, because the script sets it itself" in output
    assert json.loads(RESULT.read_text()) == CONFIG


@pytest.mark.sweep
def test_arg_mappings_reach_the_flags_of_the_script(tune, warm):
    section = CONFIG["autotuning"] | {
        "arg_mappings": {"train_micro_batch_size_per_gpu": "--batch", "stage ": "--stage"},
        "min_train_micro_batch_size_per_gpu": 4,
    }
    job = *warm, "2", JOB, *config_file(autotuning=section), "--batch", "1", "--stage=2"
    _, trials = tune("--exhaustive", "--trials", "3", *only("stage", "micro-batch"), *job)
    assert [trial["ending"] for trial in trials] == ["measured"] * 3
    assert [(t["layout"]["stage"], t["micro_batch"]) for t in trials] == [(2, 1), (2, 4), (0, 4)]


def test_a_trial_that_fails_is_a_row_of_the_table(tune, warm):
    faults = json.dumps({2: "allocate", 0: "killed", 1: "raise"})
    job = *warm, "2", JOB, *config_file(), "--faults", faults
    output, trials = tune("--exhaustive", *only("stage"), *job)
    endings = {trial["layout"]["stage"]: trial["ending"] for trial in trials}
    assert endings == {0: "out of host memory", 1: "failed", 2: "out of host memory", 3: "measured"}
    assert "failed: ValueError: the script's own bug" in output
    assert "Traceback" in Path("autotuning_exps/trial-3.log").read_text()
    zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
    assert json.loads(RESULT.read_text())["zero_optimization"] == zero


def test_a_trial_that_hangs_is_a_row_of_the_table(tune, warm, monkeypatch):
    # Only the second trial gets a short patience, which the first might exceed on a busy machine.
    monkeypatch.setattr("anyzero.tools.tune.tuner._LEAST_PATIENCE_SECONDS", 1)
    monkeypatch.setattr("anyzero.tools.tune.tuner._SLOWEST", 0)
    job = *warm, "2", JOB, *config_file(), "--faults", '{"0": "hang"}'
    output, trials = tune("--exhaustive", "--trials", "2", *only("stage"), *job)
    assert [trial["ending"] for trial in trials] == ["measured", "hung"]
    assert "hung: no progress for 1 s" in output


def test_a_device_that_is_too_small_leads_to_offload_or_to_what_is_short(tune, warm, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "sim")
    job = *warm, "1", JOB, *config_file(train_batch_size=1), "--width", "256"
    monkeypatch.setenv("ANYZERO_SIM_CAPACITY", str(14 << 20))  # the model's state takes 16 MiB
    output, trials = tune("--trials", "2", *job)
    assert [trial["ending"] for trial in trials] == ["out of memory", "measured"], output
    assert (
        json.loads(RESULT.read_text())["zero_optimization"]["offload_optimizer"]["device"] == "cpu"
    )
    RESULT.unlink()
    output, _ = tune("--memory-limit", "1MiB", *job, status=1)
    assert "Nothing fits" in output and "of memory on each rank, and there is 1.0 MiB" in output
    assert not RESULT.exists()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--faults", '{"2": "raise"}'], "ValueError: the script's own bug"),
        (["--steps", "1"], "The script ended after 1 step"),
        pytest.param(["--steps", "many"], "invalid int value", marks=pytest.mark.sweep),
    ],
)
def test_a_job_that_does_not_run_as_given_is_explained(tune, warm, flags, expected):
    output, trials = tune(*warm, "1", JOB, *config_file(), *flags, status=1)
    assert expected in output and trials is None


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("train.py", "Put `anyzero launch` or `python` before a script"),
        ("true", "The command trained nothing with anyzero"),
        ("--keep lr true", "--keep has 'lr'"),
        ("--memory-limit lots true", "--memory-limit is 'lots'"),
        ("-o mine.json true", "mine.json exists"),
        ("-o absent/new.json true", "which is not a folder"),
        ("--cluster mine.json true", "is not what `anyzero bench` writes"),
    ],
)
def test_bad_arguments_are_explained(folder, arguments, expected):
    Path("mine.json").write_text("{}")
    result = invoke("tune", *arguments.split())
    assert result.exit_code == 1 and expected in result.output
    assert contents(folder) == {folder / "mine.json": b"{}"}


@pytest.mark.sweep
def test_ctrl_c_leaves_no_process(folder):
    job = JOB, *config_file(), "--faults", '{"2": "hang"}', "--with-child"
    launch = "launch", "-H", "", "--master_port", str(free_port()), "--autotuning", "tune"
    with subprocess.Popen([sys.executable, "-m", "anyzero", *launch, *job]) as tuner:
        logs = lambda: (log.read_text() for log in folder.glob(".anyzero-tune-*/1/output.log"))  # noqa: E731
        wait_until(lambda: tuner.poll() is not None or any("hanging" in log for log in logs()))
        tuner.send_signal(signal.SIGINT)
    assert tuner.returncode == 130
    assert [
        command for command in survivors(folder) if "anyzero" in command or "-S" in command
    ] == []
    assert not any(JOB in command for command in survivors(folder))
    assert [path.name for path in folder.iterdir()] == ["config.json"]


@pytest.mark.sweep
def test_run_goes_on_to_the_job_with_the_changes(warm, folder):
    job = *warm, "2", JOB, "--dict", json.dumps(CONFIG), "--faults", '{"2": "allocate"}'
    tune = "tune", "--run", "--trials", "2", *only("stage"), "--exhaustive"
    subprocess.run([sys.executable, "-m", "anyzero", *tune, *job], check=True)
    assert json.loads(Path("finished.json").read_text())["stage"] == 0


@pytest.mark.sweep
def test_the_launcher_tunes_and_then_runs(folder):
    section = CONFIG["autotuning"] | {"enabled": True, "tuner_num_trials": 2, "results_dir": "best"}
    launch = "launch", "-H", "", "--num_gpus", "2", "--master_port", str(free_port())
    job = JOB, *config_file(autotuning=section), "--pause", "0.2"
    subprocess.run([sys.executable, "-m", "anyzero", *launch, "--autotuning=run", *job], check=True)
    size = json.loads(Path("best", RESULT.name).read_text())["train_micro_batch_size_per_gpu"]
    assert size > 1 and json.loads(Path("finished.json").read_text())["batch"][:2] == [8, size]


@pytest.mark.sweep
def test_torchrun_and_offload_to_a_disk(tune, folder):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"
    job = *torchrun, "--master_addr=127.0.0.1", f"--master_port={free_port()}", JOB, *config_file()
    _, trials = tune("--exhaustive", *only("offload"), "--nvme-path", "swap", *job)
    ran = [(trial["layout"]["optimizer"], trial["ending"]) for trial in trials]
    assert ran == [("none", "measured"), ("nvme", "measured")]
    assert not list(folder.glob("swap/*"))
