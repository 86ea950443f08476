"""Hostfiles, filters, devices, cores and variables: all that is settled before a worker starts."""

import os
import pwd
import socket
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from anyzero.accelerator import Accelerator
from anyzero.errors import LaunchError
from anyzero.tools.launch import cores, request
from anyzero.tools.launch.files import read_environment_file, travelling_variables
from anyzero.tools.launch.slots import show_only
from anyzero_cuda import visibility
from tests.cli.commands import invoke

CLEAN = "a slots=2\nb slots=4\nc slots=1\n"
ALL = {"a": [0, 1], "b": [0, 1, 2, 3], "c": [0]}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """The job that a command line comes to, or its error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))

    def plan(*flags, hostfile=CLEAN):
        (tmp_path / "hosts").write_bytes(hostfile.encode() if type(hostfile) is str else hostfile)
        with (
            mock.patch.object(request.Ssh, "run", return_value=0) as remote,
            mock.patch.object(request, "run_node", return_value=(0, 0)) as local,
        ):
            result = invoke("launch", "-H", "hosts", "--master_addr=m", *flags, "train.py")
        assert (result.exit_code == 0) == (remote.called or local.called)
        return result.output if result.exit_code else (remote.call_args or local.call_args)[0][0]

    return plan


@pytest.mark.parametrize(
    "hostfile",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "# ours\n\n  a\tslots=2  # the new one\n \nb slots=4 max_slots=8\nd slots=0\nc slots=1",
    ],
)
def test_a_hostfile_as_people_save_it(plan, hostfile):
    assert plan(hostfile=hostfile) == plan()


@pytest.mark.parametrize(
    ("hostfile", "expected"),
    [
        (CLEAN + "B slots=1\n", "line 4: B is listed twice"),
        ("-v slots=1\nb slots=1\n", "line 1: '-v' is not a host name"),
        ("a,b slots=1\n", "'a,b' is not a host name"),
        ("a slots=1\nb\n", "line 2: expected `HOST slots=COUNT`"),
        ("a slots=1,2\n", "line 1: expected"),
        ("a slots=999999999\n", "the most is 1024"),
        ("# none\n", "names no host"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        pytest.param("#" * 2**21, "over 1 MB", id="huge"),
    ],
)
def test_a_bad_hostfile_is_explained(plan, hostfile, expected):
    assert expected in plan(hostfile=hostfile)


@pytest.mark.parametrize(
    ("flags", "hosts"),
    [
        ("", ALL),
        ("-i c@b:2,0@b:2", {"b": [0, 2], "c": [0]}),
        ("-e a@b:1", {"b": [0, 2, 3], "c": [0]}),
        ("--num_nodes 2", {"a": [0, 1], "b": [0, 1, 2, 3]}),
        ("--num_nodes 2 --num_accelerators 1", {"a": [0], "b": [0]}),
        ("--num_nodes -1 --num_gpus -1", ALL),
        ("--hostfile= --include localhost:0,1", {"localhost": [0, 1]}),
    ],
)
def test_flags_choose_hosts_and_slots(plan, flags, hosts):
    assert list(plan(*flags.split()).hosts.items()) == list(hosts.items())


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-i d", "no host 'd'"),
        ("-e a:2", "a has no slot 2"),
        ("-i a:x", "such as a@b:0,2"),
        ("-e a@b@c", "No slot is left"),
        ("-i a -e b", "not both"),
        ("-i a --num_gpus 1", "do not go with"),
        ("--num_nodes 4", "the only hosts are a, b, c"),
        ("--module --no_python", "not both"),
        ("--no_ssh --node_rank 3", "--node_rank from 0 to 2"),
        ("--launcher rsh", "not 'rsh'"),
        ("--autotuning yes", "tune or run, not 'yes'"),
        ("--autotuning tune --no_ssh", "each host would choose its own trials"),
        ("-H absent", "absent"),
        ("--min_elastic_nodes 2", "need --elastic_training"),
        ("--elastic_training --min_elastic_nodes 4", "the number of hosts, which is 3"),
        ("--elastic_training --min_elastic_nodes 3 --max_elastic_nodes 2", "which is 2"),
        ("--elastic_training --elastic_node_counts 4,8", "no count from 1 to 3"),
        ("--elastic_training --elastic_node_counts two", "the likes of 2,4,8"),
        ("--hang_timeout 0", "at least 1"),
        ("--host_timeout nan", "at least 1"),
    ],
)
def test_bad_flags_are_explained(plan, flags, expected):
    assert expected in plan(*flags.split())


@pytest.mark.parametrize(
    ("flags", "sizes", "restarts"),
    [
        ("", [], 0),
        ("--elastic_training", [1, 2, 3], 3),
        ("--elastic_training --min_elastic_nodes 2 --max_elastic_nodes 9", [2, 3], 3),
        ("--elastic_training --elastic_node_counts 4,2,1 --max_restarts 0", [1, 2], 0),
    ],
)
def test_flags_choose_an_elastic_jobs_sizes(plan, flags, sizes, restarts):
    job = plan(*flags.split())
    assert (job.elastic_sizes, job.max_restarts) == (sizes, restarts)


def test_the_command_lines_that_accelerate_builds(plan):
    job = plan(*"--no_local_rank --launcher pdsh --num_gpus 2 --master_port 7 --module".split())
    assert (job.program[1:], job.passes_local_rank) == (["-u", "-m", "train.py"], False)
    job = plan(*"--node_rank 1 --no_ssh --num_gpus 2 --no_python".split())
    assert (job.program, job.passes_local_rank, job.master_addr) == (["train.py"], True, "m")


def test_one_host_meets_on_loopback_whatever_the_address(plan):
    assert plan("-i", "b").master_addr == "127.0.0.1"


@pytest.mark.parametrize(
    ("host", "is_here"), [("gpu-1", False), ("gpu-10", True), ("me@GPU-10.lab", True)]
)
def test_a_job_for_one_other_host_says_that_it_runs_here(plan, host, is_here):
    with (
        mock.patch.object(socket, "gethostname", return_value="gpu-10"),
        mock.patch.object(request, "say") as say,
    ):
        plan(hostfile=f"{host} slots=1")
    assert say.called != is_here


def test_a_user_with_no_home_can_launch(plan, monkeypatch):
    monkeypatch.delenv("HOME")
    with mock.patch.object(pwd, "getpwuid", side_effect=KeyError):
        assert plan("--hostfile=").hosts == {"localhost": [0]}


def test_a_pid_file_that_a_killed_launcher_left_is_no_obstacle(plan):
    (stale := Path(f"/tmp/{os.getpid()}.deepspeed")).touch()
    assert plan("--save_pid") == plan()
    assert not stale.exists()


class Gpus(Accelerator):
    """The cuda backend's variables, over devices that are only counted."""

    visible_devices_envs = staticmethod(visibility.variables)
    set_visible_devices_envs = staticmethod(visibility.restrict)

    def __init__(self, count):
        super().__init__("gpu", SimpleNamespace(device_count=lambda: count))


@pytest.mark.parametrize(
    ("granted", "flags", "expected"),
    [
        ("4,5", "", "4,5"),
        ("4,5", "--num_gpus 1", "4"),
        ("4,5", "-i localhost:1", "5"),
        ("4,5", "-i localhost:5", "5"),
        ("4,5", "-e localhost:0", "5"),
        ("GPU-a,GPU-b", "-i localhost:1", "GPU-b"),
        (None, "-i localhost:1", "1"),
    ],
)
def test_workers_use_only_the_devices_that_were_granted(plan, granted, flags, expected):
    with (
        mock.patch.dict(os.environ, {visibility.CUDA: granted} if granted else {}),
        mock.patch.object(request, "get_accelerator", return_value=Gpus(2)),
    ):
        slots = plan("--hostfile=", *flags.split()).hosts["localhost"]
        show_only(Gpus(2), "localhost", slots, shown := {})
    assert shown == {visibility.CUDA: expected}


def test_more_slots_than_were_granted_are_refused(monkeypatch):
    monkeypatch.setenv(visibility.CUDA, "4,5")
    with pytest.raises(LaunchError, match=r"3 slots on b, which may use 2 gpu device\(s\), 4,5"):
        show_only(Gpus(2), "b", [0, 1, 2], {})


def test_a_grant_that_another_variable_counts_within_is_kept(monkeypatch):
    monkeypatch.setattr(visibility, "is_rocm", lambda: True)
    monkeypatch.setenv(visibility.ROCR, "4,5")
    show_only(Gpus(2), "b", [1], shown := {visibility.ROCR: "4,5"})
    assert shown == {visibility.ROCR: "4,5", visibility.HIP: "1"}


def test_ranks_get_whole_cores_of_one_socket(tmp_path, monkeypatch):
    for cpu in range(8):  # sockets alternate, and CPU n + 4 is the other thread of CPU n
        (folder := tmp_path / f"cpu{cpu}" / "topology").mkdir(parents=True)
        (folder / "physical_package_id").write_text(f"{cpu % 2}\n")
        (folder / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    monkeypatch.setattr(cores, "_TOPOLOGY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    assert cores.divide_cores(2, None) == [[[0, 4], [2, 6]], [[1, 5], [3, 7]]]
    assert cores.divide_cores(2, "1, 2-2") == [[[2]], [[1]]]
    for ranks, core_list, problem in [(5, None, "4 core"), (1, "7-8", "CPU 8"), (1, "3-1", "3-5")]:
        with pytest.raises(LaunchError, match=problem):
            cores.divide_cores(ranks, core_list)


def test_which_variables_travel(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    (home / ".deepspeed_env").write_text("A=home\nB=home\nNCCL_DEBUG=file\nPYTHONPATH=/old:/ours\n")
    (tmp_path / ".deepspeed_env").write_bytes(
        b"\xef\xbb\xbf# note\r\n\r\nB=first\r\nexport B=it's $HOME # = x\r\nEMPTY=\r\n"
    )
    monkeypatch.chdir(tmp_path)
    ours = {"HOME": str(home), "NCCL_DEBUG": "shell", "PYTHONPATH": "/ours", "VENDOR_X": "1"}
    with mock.patch.dict(os.environ, ours | {"TOKEN": "stays"}, clear=True):
        assert travelling_variables(["VENDOR_"]) == {
            "A": "home",
            "B": "it's $HOME # = x",
            "EMPTY": "",
            "NCCL_DEBUG": "file",
            "PYTHONPATH": f"/ours:{tmp_path}:/old",
            "VENDOR_X": "1",
        }


def test_quotes_that_a_shell_would_remove_are_pointed_out(tmp_path, capsys):
    (path := tmp_path / "env").write_text("A='a b'\nB=\"b\"\nC=it's\n")
    assert read_environment_file(path)["A"] == "'a b'"
    assert "the quotes are part of A, B." in capsys.readouterr().err


def test_a_line_that_sets_nothing_is_named_but_not_shown(tmp_path):
    (path := tmp_path / "env").write_text("A=1\nsecret\n")
    with pytest.raises(LaunchError, match=r"line 2: expected NAME=VALUE\.$"):
        read_environment_file(path)
