"""Launches through a real sshd, between network namespaces."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch

from tests.launch.cluster import ADDRESSES, NOBODY, two_hosts
from tests.launch.support import (
    AWKWARD,
    BOTH_WAIT,
    PROBE,
    TRAINER,
    assert_trained_like_the_reference,
    ending,
    launching,
    reports,
    survivors,
    wait_until,
)

pytestmark = pytest.mark.hosts


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "it's a $folder").mkdir()
    return folder


@pytest.fixture
def start(cluster, folder):
    def start(*arguments, hosts="alpha slots=1\nbeta slots=1\n", env=None):
        (folder / "hosts").write_text(hosts)
        prefix, flags = cluster
        return launching(folder, "-H", "hosts", *flags, *arguments, env=env, prefix=prefix)

    return start


def test_two_hosts_train_like_the_reference(start, folder):
    with start(TRAINER, hosts="alpha slots=2\nbeta slots=1\n") as launcher:
        status, output = ending(launcher)
    assert status == 0, output
    assert_trained_like_the_reference(folder, ranks=3, first_step=0)
    assert ADDRESSES["beta"] in torch.load(folder / "result0.pt", weights_only=True)["peers"]


def test_a_job_whose_remote_worker_is_killed_resumes_and_finishes(start, folder):
    with start("--max_restarts=1", TRAINER, "--die") as launcher:
        status, output = ending(launcher)
    assert status == 0, output
    assert "Rank 1 on beta was ended by signal 9" in output
    assert_trained_like_the_reference(folder, ranks=2, first_step=2)


def test_arguments_and_variables_arrive_as_typed(start, folder):
    value = """a "b" 'c' $HOME `id` \\"""
    (folder / ".deepspeed_env").write_text(f"FROM_FILE={value}\n")
    (folder / "set up").write_text("export FROM_SCRIPT=yes\n")
    env = {"NCCL_X": f"{value}\n", "PYTHONPATH": "/a b", "PRIVATE": "stays"}
    hosts = "localhost slots=1\nbeta slots=1\n"
    with start("--venv_script", "set up", PROBE, *AWKWARD, hosts=hosts, env=env) as launcher:
        status, output = ending(launcher)
    assert (status, output.count("hello")) == (0, 2), output
    for report in reports(folder, 2):
        assert report["argv"] == ["--local_rank=0", *AWKWARD]
        names = "FROM_FILE FROM_SCRIPT NCCL_X PYTHONPATH PRIVATE MASTER_ADDR".split()
        expected = [value, "yes", f"{value}\n", f"/a b:{folder}", None, ADDRESSES["alpha"]]
        assert [report["env"].get(name) for name in names] == expected


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_ending_the_launcher_leaves_no_worker_on_any_host(start, folder, number):
    with start("--max_restarts=2", PROBE, env=BOTH_WAIT) as launcher:
        reports(folder, 2)
        os.killpg(launcher.pid, number)
        status, output = ending(launcher)
    assert status == (130 if number == signal.SIGINT else -number)
    assert "Traceback" not in output
    wait_until(lambda: not survivors(folder), 10)


def test_a_failure_on_one_host_stops_the_other_and_gives_its_status(start, folder):
    with start(PROBE, env={"PYTHON_PROBE": json.dumps({0: "wait", 1: 7})}) as launcher:
        status, output = ending(launcher)
    assert status == 7
    assert "Rank 1 on beta exited with status 7" in output
    wait_until(lambda: not survivors(folder), 10)


@pytest.mark.parametrize("order", [1, -1], ids=["last", "first"])
def test_an_unreachable_host_is_named(start, folder, order):
    hosts = "".join(f"{name} slots=1\n" for name in ["alpha", NOBODY][::order])
    with start(PROBE, hosts=hosts) as launcher:
        status, output = ending(launcher)
    assert status == 1
    assert f"Cannot reach {NOBODY} by ssh" in output and "hello" not in output
    wait_until(lambda: not survivors(folder), 10)


def test_a_port_in_use_on_the_first_host_is_named(start, cluster, folder):
    hold = "import socket; held = socket.create_server(('', 29555)); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*cluster[0], sys.executable, "-c", hold], **pipes) as holder:
        holder.stdout.readline()
        with start("--master_port=29555", PROBE) as launcher:
            status, output = ending(launcher)
        wait_until(lambda: not survivors(folder), 10)
        holder.communicate(b"\n")
    assert status == 1
    assert "alpha: Cannot listen on port 29555" in output
