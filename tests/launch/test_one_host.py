"""Real launches, over loopback."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed import PrefixStore, TCPStore

from anyzero.tools.launch.network import accepts_connections
from tests.launch.support import (
    AWKWARD,
    BOTH_WAIT,
    PROBE,
    TRAINER,
    assert_trained_like_the_reference,
    ending,
    free_port,
    launch,
    launching,
    reports,
    survivors,
    wait_until,
)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's process controls")


@pytest.fixture
def two_ranks():
    return ["--num_gpus=2", "--master_port", free_port()]


def test_workers_get_their_variables_and_their_arguments_as_typed(tmp_path, two_ranks):
    arguments = [*AWKWARD, "--help", "--num_gpus", "--"]
    status, output = launch(tmp_path, *two_ranks, PROBE, *arguments)
    assert status == 0
    assert output.count("hello") == 2 and "anyzero" not in output
    for rank, report in enumerate(reports(tmp_path, 2)):
        assert report["argv"] == [f"--local_rank={rank}", *arguments]
        expected = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
        expected |= {"LOCAL_SIZE": 2, "CROSS_RANK": 0, "CROSS_SIZE": 1}
        expected |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": two_ranks[-1]}
        assert {name: report["env"][name] for name in expected} == {
            name: str(value) for name, value in expected.items()
        }
        assert 1 <= int(report["env"]["OMP_NUM_THREADS"]) <= max(1, os.cpu_count() // 2)


@linux_only
def test_a_module_with_bound_cores_and_a_log_for_each_rank(tmp_path):
    cpu = max(os.sched_getaffinity(0))
    flags = ["--bind_cores_to_rank", "--bind_core_list", cpu, "--enable_each_rank_log", "a b"]
    flags += ["--master_port", free_port(), "--no_local_rank", "--module"]
    assert launch(tmp_path, *flags, "tests.launch.probe") == (0, "")
    (report,) = reports(tmp_path, 1)
    assert (report["argv"], report["cpus"], report["env"]["OMP_NUM_THREADS"]) == ([], [cpu], "1")
    assert [log.read_text() for log in tmp_path.glob("a b/*_rank0.log")] == ["hello from rank 0\n"]


def test_a_worker_ended_by_signal_9_is_named_and_the_rest_are_stopped(tmp_path, two_ranks):
    env = {"PYTHON_PROBE": json.dumps({0: "wait", 1: "kill"})}
    status, output = launch(tmp_path, *two_ranks, PROBE, env=env)
    assert status == 137
    assert "Rank 1 on localhost was ended by signal 9" in output and "memory" in output
    assert "Rank 0" not in output
    wait_until(lambda: not survivors(tmp_path))


def test_ctrl_c_leaves_no_worker_and_a_hang_up_under_nohup_is_ignored(tmp_path, two_ranks):
    flags = [*two_ranks, "--max_restarts=3", "--save_pid", PROBE]
    with launching(tmp_path, *flags, env=BOTH_WAIT, prefix=["nohup"]) as launcher:
        reports(tmp_path, 2)
        pid_file = Path(f"/tmp/{launcher.pid}.deepspeed")
        assert pid_file.read_text() == str(launcher.pid)
        os.killpg(launcher.pid, signal.SIGHUP)
        os.killpg(launcher.pid, signal.SIGINT)
        status, output = ending(launcher)
    assert status == 130 and "Traceback" not in output
    assert not pid_file.exists()
    wait_until(lambda: not survivors(tmp_path))


def test_sigterm_while_a_host_waits_for_another_ends_the_launcher(tmp_path):
    (tmp_path / "hosts").write_text("a slots=1\nb slots=1\n")
    flags = ["-H", "hosts", "--no_ssh", "--node_rank=0", "--master_addr=127.0.0.1"]
    port = free_port()
    with launching(tmp_path, *flags, "--master_port", port, PROBE) as launcher:
        wait_until(lambda: accepts_connections("127.0.0.1", port))
        store = PrefixStore("anyzero/launch", TCPStore("127.0.0.1", port))
        store.wait(["job"])  # it has opened the rendezvous
        launcher.terminate()
        assert ending(launcher) == (143, "")


@linux_only
def test_a_program_does_not_outlive_a_launcher_that_is_killed(tmp_path, two_ranks):
    with launching(tmp_path, *two_ranks, "--no_local_rank", "--no_python", "sleep", 600):
        wait_until(lambda: survivors(tmp_path).count(["sleep", "600"]) == 2)
    wait_until(lambda: not survivors(tmp_path))


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, output = launch(tmp_path, "--master_port", port, PROBE)
    assert status == 1
    assert f"port {port}" in output and "--master_port" in output and "Traceback" not in output


def test_without_ssh_hosts_of_different_sizes_restart_and_fail_together(tmp_path):
    (tmp_path / "hosts").write_text("a slots=1\nb slots=2\n")
    flags = ["-H", "hosts", "--no_ssh", "--master_addr=127.0.0.1", "--master_port", free_port()]
    flags += ["--max_restarts=1", "--node_rank"]
    env = {"PYTHON_PROBE": json.dumps({0: "wait", 2: 7})}
    with launching(tmp_path, *flags, 1, PROBE, env=env) as second:
        (first_status, first_output) = launch(tmp_path, *flags, 0, PROBE, env=env)
        second_status, second_output = ending(second)
    assert (first_status, second_status) == (7, 7)
    assert first_output.count("restart 1 of 1") == 1
    assert second_output.count("Rank 2 on b exited with status 7") == 2
    names = "LOCAL_RANK LOCAL_WORLD_SIZE CROSS_RANK TORCHELASTIC_RESTART_COUNT".split()
    seen = ["".join(report["env"][name] for name in names) for report in reports(tmp_path, 3)]
    assert [values[:3] for values in seen] == ["010", "021", "121"]
    assert seen[2][3] == "1"
    wait_until(lambda: not survivors(tmp_path))


def test_a_killed_job_resumes_from_its_checkpoint_and_listens_on_loopback_only(tmp_path, two_ranks):
    status, output = launch(tmp_path, *two_ranks, "--max_restarts=1", TRAINER, "--die")
    assert status == 0, output
    assert "Rank 1 on localhost was ended by signal 9" in output
    assert_trained_like_the_reference(tmp_path, ranks=2, first_step=2)
    for rank in range(2):
        listening = torch.load(tmp_path / f"result{rank}.pt", weights_only=True)["listening"]
        assert len(listening) >= 3  # the launcher's two stores, and gloo
        assert set(listening) <= {"127.0.0.1", "::1"}
