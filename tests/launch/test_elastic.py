"""Real jobs that lose a host, take it back, or are told to stop. None has checkpoint code."""

import json
import os
import re
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import torch

from tests.launch import long_job
from tests.launch.cluster import ADDRESSES, running_hosts
from tests.launch.long_job import SAMPLES, STEPS
from tests.launch.support import (
    PROBE,
    ending,
    free_port,
    launch,
    launching,
    reports,
    survivors,
    wait_until,
)
from tests.support.ranks import run_alone

JOB = long_job.__file__
EXAMPLE = Path(__file__).parents[2] / "examples" / "slurm.sbatch"
LOSE_AND_RETURN = [JOB, "4:0", "7:1"]


def until_held(folder, attempt, ranks, launcher):
    paths = [folder / f"held{attempt}-{rank}" for rank in range(ranks)]
    wait_until(lambda: launcher.poll() is not None or all(path.exists() for path in paths))
    assert launcher.poll() is None, ending(launcher)


def has_started(launcher):
    """It is past its imports once it has made its folder, and so has a janitor for that."""
    with suppress(psutil.Error):
        children = psutil.Process(launcher.pid).children()
        return any("anyzero-janitor" in child.cmdline() for child in children)
    return False


def history(folder):
    """Each attempt's ranks, and the samples of each of its steps."""
    attempts = defaultdict(lambda: defaultdict(list))
    for log in folder.glob("samples*.jsonl"):
        for line in map(json.loads, log.read_text().splitlines()):
            attempts[line["attempt"], line["ranks"]][line["step"]] += line["samples"]
    return [(ranks, attempts[attempt, ranks]) for attempt, ranks in sorted(attempts)]


def run_unbroken(folder):
    os.chdir(folder)
    long_job.main()


def assert_ends_like_the_unbroken_run(folder):
    (unbroken := folder / "unbroken").mkdir()
    run_alone(run_unbroken, unbroken)
    [(_, batches)] = history(unbroken)
    kept = {}
    for _, steps in history(folder):
        kept |= steps
    assert [sorted(kept[step]) for step in range(STEPS)] == list(map(sorted, batches.values()))
    assert sorted(sample for batch in kept.values() for sample in batch) == list(range(SAMPLES))
    optimizer = long_job.new_optimizer(model := long_job.new_model())
    for batch in batches.values():
        long_job.loss_on(model, torch.tensor(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
    for run in (folder, unbroken):
        weights = torch.load(run / "weights0.pt", weights_only=True)
        torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=1e-6)


def assert_lost_a_host_and_took_it_back(folder, output):
    (three, before), (two, without), (again, after) = history(folder)
    assert (three, two, again) == (3, 2, 3), output
    assert (max(before), min(without)) == (3, long_job.SAVE_STEPS)
    assert min(after) == max(without) + 1  # the return cost no step
    assert_ends_like_the_unbroken_run(folder)


@pytest.fixture
def start_host(tmp_path):
    """Starts one of three hosts' launchers, which meet over loopback."""
    (tmp_path / "hosts").write_text("a slots=1\nb slots=1\nc slots=1\n")
    flags = ["-H", "hosts", "--no_ssh", "--master_addr=127.0.0.1", "--master_port", free_port()]
    with ExitStack() as stack:
        yield lambda node, *arguments: stack.enter_context(
            launching(tmp_path, *flags, "--elastic_training", "--node_rank", node, *arguments)
        )
    wait_until(lambda: not survivors(tmp_path))


def test_a_job_goes_on_without_a_host_and_takes_it_back(tmp_path, start_host):
    flags = ["--min_elastic_nodes=2", "--max_restarts=0", "--host_timeout=8", *LOSE_AND_RETURN]
    b, c = (start_host(node, *flags) for node in (1, 2))
    wait_until(lambda: has_started(b) and has_started(c))
    a = start_host(0, *flags)  # last, so that it does not tire of waiting for the others
    until_held(tmp_path, 0, 3, a)
    b.kill()
    until_held(tmp_path, 1, 2, a)
    b = start_host(1, *flags)
    (status, output), *others = map(ending, (a, b, c))
    assert [status, *(status for status, _ in others)] == [0, 0, 0], (output, others)
    assert "b has been silent" in output and "runs on 2 of 3 hosts: a, c" in output
    assert "b is joining" in output
    assert_lost_a_host_and_took_it_back(tmp_path, output)
    folders = {Path(held.read_text()) for held in tmp_path.glob("held*")}
    assert len(folders) == 3 and not any(folder.exists() for folder in folders)


@pytest.mark.sweep
def test_a_host_with_notice_leaves_and_the_loss_of_the_first_ends_the_job(tmp_path, start_host):
    flags = ["--host_timeout=30", JOB, "4:0", "10:1"]
    b, c, a = (start_host(node, *flags) for node in (1, 2, 0))
    until_held(tmp_path, 0, 3, a)
    b.terminate()
    assert ending(b)[0] == 75
    until_held(tmp_path, 1, 2, a)
    a.kill()
    status, output = ending(c)
    assert status == 1 and "Lost contact with the job's first host" in output
    assert "b is leaving" in ending(a)[1]
    (_, before), (_, after) = history(tmp_path)
    assert min(after) == max(before) + 1
    for log in tmp_path.glob("samples*"):  # the next launch counts its attempts from 0 again
        log.write_text(re.sub(r'"attempt": (\d)', r'"attempt": -1\1', log.read_text()))
    status, output = launch(tmp_path, "--master_port", free_port(), JOB)
    assert status == 0 and "Resuming at step 9" in output
    assert_ends_like_the_unbroken_run(tmp_path)


@pytest.mark.sweep
def test_a_job_whose_config_does_not_fit_all_hosts_runs_on_fewer(tmp_path, start_host, monkeypatch):
    monkeypatch.setenv("PYTHON_MORE_CONFIG", json.dumps({"gradient_accumulation_steps": 3}))
    hosts = [start_host(node, "--host_timeout=60", "--max_restarts=0", JOB) for node in range(3)]
    statuses, outputs = zip(*map(ending, hosts), strict=True)
    assert statuses == (0, 0, 0) and "does not fit 3 hosts" in outputs[0], outputs
    assert [ranks for ranks, _ in history(tmp_path)] == [2]
    assert_ends_like_the_unbroken_run(tmp_path)


@pytest.mark.sweep
def test_the_slurm_script_requeues_a_job_that_has_saved_on_its_signal(tmp_path):
    """The stand-ins start each task, signal every process as slurmstepd does, and log requeues."""
    (tools := tmp_path / "bin").mkdir()
    scripts = {
        "srun": 'while [[ $1 == -* ]]; do shift; done\nfor n in 0 1; do SLURM_NODEID=$n "$@" & '
        "tasks+=($!); echo $! >>tasks; done\nfor t in ${tasks[@]}; do wait $t; s=$?; "
        "((s > worst)) && worst=$s; done\nexit ${worst:-0}",
        "scontrol": "[[ $1 == show ]] && printf '127.0.0.1\\nlocalhost\\n' || echo $@ >>requeued",
        "anyzero": f'exec "{sys.executable}" -m anyzero "$@"',
    }
    for name, text in scripts.items():
        (tools / name).write_text(f"#!/bin/bash\n{text}\n")
        (tools / name).chmod(0o755)
    paths = [str(EXAMPLE.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PATH": f"{tools}:{os.environ['PATH']}", "PYTHONPATH": ":".join(paths)}
    env |= {"DS_ACCELERATOR": "cpu", "MASTER_PORT": str(free_port()), "SLURM_JOB_ID": "77"}
    env |= {"SLURM_JOB_NODELIST": "two", "SLURM_GPUS_ON_NODE": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(["bash", EXAMPLE, JOB, "4:0"], cwd=tmp_path, env=env, **pipes) as batch:
        try:
            until_held(tmp_path, 0, 2, batch)
        finally:
            for task in (tmp_path / "tasks").read_text().split():
                os.kill(int(task), signal.SIGUSR1)
        status, output = ending(batch)
    assert status == 75 and (tmp_path / "requeued").read_text() == "requeue 77\n", output
    [(_, steps)] = history(tmp_path)
    assert (tmp_path / "run/latest").read_text().strip() == f"auto_step{max(steps) + 1}"


@pytest.fixture
def cluster(tmp_path_factory, tmp_path):
    (tmp_path / "hosts").write_text("".join(f"{name} slots=1\n" for name in ADDRESSES))
    with running_hosts(tmp_path_factory.mktemp("cluster"), ADDRESSES) as cluster:
        yield cluster


def through_ssh(cluster, folder, *arguments, **settings):
    flags = ["-H", "hosts", *cluster.flags, "--elastic_training", "--host_timeout=10"]
    return launching(folder, *flags, *arguments, prefix=cluster.on("alpha"), **settings)


@pytest.mark.hosts
def test_one_of_three_hosts_loses_its_power_and_returns(cluster, tmp_path):
    with through_ssh(cluster, tmp_path, "--max_restarts=0", *LOSE_AND_RETURN) as launcher:
        until_held(tmp_path, 0, 3, launcher)
        cluster.cut_power("beta")
        until_held(tmp_path, 1, 2, launcher)
        cluster.boot("beta")
        status, output = ending(launcher)
    assert status == 0, output
    assert_lost_a_host_and_took_it_back(tmp_path, output)
    wait_until(lambda: not survivors(tmp_path), 10)


@pytest.mark.hosts
def test_sigterm_goes_through_ssh_and_the_job_saves(cluster, tmp_path):
    with through_ssh(cluster, tmp_path, JOB, "4:0") as launcher:
        until_held(tmp_path, 0, 3, launcher)
        launcher.terminate()
        status, output = ending(launcher)
    assert status == 75, output
    assert (tmp_path / "run/latest").read_text().strip() == "auto_step5"
    wait_until(lambda: not survivors(tmp_path), 10)


@pytest.mark.hosts
def test_a_first_host_that_vanishes_ends_the_job(cluster, tmp_path):
    (tmp_path / "hosts").write_text("beta slots=1\nalpha slots=1\ngamma slots=1\n")
    env = {"PYTHON_PROBE": json.dumps(dict.fromkeys(range(3), "wait"))}
    with through_ssh(cluster, tmp_path, PROBE, env=env) as launcher:
        reports(tmp_path, 3)
        cluster.cut_power("beta")
        status, output = ending(launcher)
    assert status == 1 and "Lost contact with the job's first host" in output
    wait_until(lambda: not survivors(tmp_path), 10)
