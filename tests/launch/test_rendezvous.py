"""Hosts that disagree, stay away or fall silent."""

import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from pathlib import PurePath
from types import SimpleNamespace
from unittest import mock

import pytest
from torch.distributed.elastic.rendezvous import dynamic_rendezvous
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend

from anyzero.comm import process_group
from anyzero.errors import LaunchError
from anyzero.tools.launch import rendezvous
from anyzero.tools.launch.job import LOOPBACK, JobSpec
from anyzero.tools.launch.rendezvous import JobRendezvous
from tests.launch.support import free_port, wait_until


@pytest.fixture
def job():
    hosts = {"a": [0], "b": [0]}
    with mock.patch.dict(os.environ):  # a rendezvous sets a variable of torch's
        yield JobSpec(hosts, [], [], False, LOOPBACK, free_port(), 0, False, None, None)


@pytest.fixture
def hosts(job):
    """Makes both hosts and has them meet. Their heartbeats end with the test."""
    made = []

    def begin_both():
        made.extend([JobRendezvous(job, 0), JobRendezvous(job, 1)])
        assert meet(made) == [job.master_port] * 2
        return made

    yield begin_both
    for host in made:
        fall_silent(host)


def meet(hosts):
    """The port that each host gives its workers."""
    with ThreadPoolExecutor() as pool:
        met = list(pool.map(JobRendezvous.next_rendezvous, hosts))
    assert [each.rank for each in met] == [0, 1]
    return [each.bootstrap_store_info.master_port for each in met]


def fall_silent(host):
    host._handler._stop_heartbeats()


def test_a_host_of_another_job_is_turned_away(job, hosts):
    first, second = hosts()
    with pytest.raises(LaunchError, match="already has a node 1"):
        JobRendezvous(job, 1)
    with pytest.raises(LaunchError, match="other hosts, slots"):
        JobRendezvous(replace(job, hosts={"a": [0], "b": [0], "c": [0]}), 2)
    first.report(0)
    assert first.outcome() is None
    second.report(0)
    assert first.outcome() == (0, 0)


def test_each_attempt_has_its_own_outcome_and_its_own_store(job, hosts):
    first, second = hosts()
    second.report(7)
    first.report(1)
    assert [first.outcome(), second.outcome()] == [(1, 7)] * 2
    ports = meet([first, second])
    assert ports[0] == ports[1] != job.master_port
    assert [first.outcome(), second.outcome()] == [None] * 2


def test_a_host_that_stays_away_is_named(job, monkeypatch):
    monkeypatch.setattr(rendezvous, "ARRIVAL_SECONDS", 0.01)
    with pytest.raises(LaunchError, match=f"b could not reach {LOOPBACK}, port {job.master_port}"):
        JobRendezvous(job, 1)
    with pytest.raises(LaunchError, match="b did not come"):
        JobRendezvous(job, 0).next_rendezvous()


def test_a_host_that_falls_silent_is_named_and_the_job_ends(hosts, monkeypatch):
    monkeypatch.setattr(rendezvous, "SILENCE_SECONDS", 2)
    first, second = hosts()
    assert [host.outcome() for host in (first, second, first)] == [None] * 3
    fall_silent(second)
    with pytest.raises(LaunchError, match="b has been silent"), first.membership():
        wait_until(first.outcome, 60)
    with pytest.raises(LaunchError, match="stopped on a"):
        second.outcome()


def test_the_hosts_clocks_need_not_agree(hosts, monkeypatch):
    def now(zone=timezone.utc):
        is_first = threading.current_thread() is first._handler._keep_alive_timer._thread
        readings.append(is_first)
        return datetime.now(zone) + timedelta(hours=is_first)

    monkeypatch.setattr(rendezvous, "SILENCE_SECONDS", 2)
    first, second = hosts()
    readings = []
    clock = SimpleNamespace(now=now, utcnow=lambda: now().replace(tzinfo=None))
    monkeypatch.setattr(dynamic_rendezvous, "datetime", clock)
    wait_until(lambda: min(readings.count(True), readings.count(False)) > 300)
    assert [first.outcome(), second.outcome()] == [None] * 2


def test_a_state_that_holds_another_class_is_not_unpickled(job):
    first = JobRendezvous(job, 0)
    C10dRendezvousBackend(first._store, "anyzero").set_state(pickle.dumps(PurePath("x")))
    with pytest.raises(LaunchError, match=r"Another program has written .* pathlib"):
        first.next_rendezvous()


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
            process_group._meet(init_method, "gloo", 0, 2)
        assert ("TORCHELASTIC_USE_AGENT_STORE" in os.environ) == launcher_serves
