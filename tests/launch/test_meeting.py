"""Hosts that disagree, stay away or fall silent."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest

from anyzero.comm import process_group
from anyzero.errors import LaunchError
from anyzero.tools.launch import meeting
from anyzero.tools.launch.job import LOOPBACK, Job
from anyzero.tools.launch.meeting import Meeting
from tests.launch.support import free_port


@pytest.fixture
def job():
    return Job({"a": [0], "b": [0]}, [], [], False, LOOPBACK, free_port(), 0, False, None, None)


def begin_both(job):
    hosts = Meeting(job, 0), Meeting(job, 1)
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda host: host.begin(0), hosts)) == [job.master_port] * 2
    return hosts


def test_a_host_of_another_job_is_turned_away(job):
    first, second = begin_both(job)
    with pytest.raises(LaunchError, match="already has a node 1"):
        Meeting(job, 1)
    with pytest.raises(LaunchError, match="other hosts, slots"):
        Meeting(replace(job, hosts={"a": [0], "b": [0], "c": [0]}), 2)
    first.report(0)
    assert first.outcome() is None
    second.report(0)
    assert first.outcome() == (0, 0)


def test_a_host_that_stays_away_is_named(job, monkeypatch):
    monkeypatch.setattr(meeting, "ARRIVAL_SECONDS", 0)
    with pytest.raises(LaunchError, match=f"b could not reach {LOOPBACK}, port {job.master_port}"):
        Meeting(job, 1)
    with pytest.raises(LaunchError, match="b did not come"):
        Meeting(job, 0).begin(0)


def test_a_host_that_falls_silent_is_named_and_the_job_ends(job, monkeypatch):
    monkeypatch.setattr(meeting, "SILENCE_SECONDS", 0)
    first, second = begin_both(job)
    assert [host.outcome() for host in (first, second, first)] == [None] * 3
    with pytest.raises(LaunchError, match="b has been silent"):
        first.outcome()
    first.quit()
    with pytest.raises(LaunchError, match="stopped on a"):
        second.outcome()


@pytest.mark.parametrize(
    ("init_method", "port", "launcher_serves"),
    [("env://", "7", True), ("env://", "8", False), (f"tcp://{LOOPBACK}:8", "7", False)],
)
def test_rank_0_serves_a_port_that_the_script_chose(init_method, port, launcher_serves):
    env = {"TORCHELASTIC_USE_AGENT_STORE": "True", process_group.LAUNCHER_PORT_VARIABLE: "7"}
    with (
        mock.patch.dict(os.environ, env | {"MASTER_PORT": port}),
        mock.patch.object(process_group, "rendezvous", side_effect=InterruptedError),
    ):
        with pytest.raises(InterruptedError):
            process_group._meet(init_method, 0, 2)
        assert ("TORCHELASTIC_USE_AGENT_STORE" in os.environ) == launcher_serves
