"""Hosts that meet at a real store, and disagree, stay away or fall silent."""

import os
import signal
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import pytest
from torch.distributed import PrefixStore, TCPStore
from torch.distributed.elastic.rendezvous import RendezvousGracefulExitError

from anyzero.comm import process_group
from anyzero.errors import LaunchError
from anyzero.tools.launch import leader, rendezvous
from anyzero.tools.launch.job import LOOPBACK, JobSpec
from anyzero.tools.launch.messages import Blame, Failure, Phase, WorkersState
from anyzero.tools.launch.process import Signals
from anyzero.tools.launch.rendezvous import JobRendezvous
from tests.launch.support import free_port, wait_until

SUCCEEDED = WorkersState(statuses=[0])
FAILED = WorkersState(statuses=[7], failures=[Failure(status=7, blame=Blame.EXITED, summary="")])


@pytest.fixture
def job():
    hosts = {"a": [0], "b": [0]}
    return JobSpec(hosts, [], [], False, LOOPBACK, free_port(), 1, False, None, None)


@pytest.fixture
def join():
    """Makes a host, which leaves when the test ends."""
    with ExitStack() as memberships:

        def join(job, node):
            host = JobRendezvous(job, node, signals := Signals())
            memberships.enter_context(host.membership())
            memberships.callback(signals.received.extend, [signal.SIGTERM] * 2)
            return host

        yield join


def meet(*hosts):
    """The port that each host gives its workers."""
    met = [host.next_rendezvous() for host in hosts]
    assert [each.rank for each in met] == [0, 1]
    return [each.bootstrap_store_info.master_port for each in met]


def ending(host):
    wait_until(lambda: host.order().phase is Phase.END, 60)
    with pytest.raises(RendezvousGracefulExitError):
        host.next_rendezvous()
    return host.order().status, host.order().message


def test_a_host_of_another_job_is_turned_away(job, join):
    first, second = join(job, 0), join(job, 1)
    assert meet(first, second) == [job.master_port] * 2
    with pytest.raises(LaunchError, match="already has a node 1"):
        join(job, 1).next_rendezvous()
    with pytest.raises(LaunchError, match="other hosts, slots"):
        join(replace(job, hosts={"a": [0], "b": [0], "c": [0]}), 2).next_rendezvous()
    first.tell(SUCCEEDED)
    second.tell(SUCCEEDED)
    assert ending(first) == ending(second) == (0, "")


def test_each_attempt_has_its_own_store_and_all_share_the_jobs_name(job, join):
    first, second = join(job, 0), join(job, 1)
    meet(first, second)
    name = first.get_run_id()
    second.tell(FAILED)
    first.tell(SUCCEEDED)
    ports = meet(first, second)
    assert ports[0] == ports[1] != job.master_port
    assert name == first.get_run_id() == second.get_run_id() != ""
    assert first.order().phase is Phase.RUN


def test_a_host_that_stays_away_is_named(job, join, monkeypatch):
    monkeypatch.setattr(rendezvous, "ARRIVAL_SECONDS", 0.01)
    monkeypatch.setattr(leader, "ARRIVAL_SECONDS", 0.01)
    with pytest.raises(LaunchError, match=f"b could not reach {LOOPBACK}, port {job.master_port}"):
        join(job, 1).next_rendezvous()
    status, message = ending(join(job, 0))
    assert status == 1 and message.startswith("b did not come")


def test_a_host_that_falls_silent_is_named_and_the_job_ends(job, join):
    job = replace(job, host_timeout=3)
    first, second = join(job, 0), join(job, 1)
    meet(first, second)
    second.set_closed()
    wait_until(lambda: first.order().phase is Phase.STOP, 60)
    first.tell(WorkersState(statuses=[143]))
    assert ending(first) == (1, "b has been silent for 3 seconds.")


def test_a_strangers_words_in_the_store_are_an_error(job, join):
    first = join(job, 0)
    store = PrefixStore("anyzero/launch", TCPStore(LOOPBACK, job.master_port))
    store.wait(["job"])
    store.set("reports/1", b"\x80\x04cpathlib\nPurePath\n.")
    with pytest.raises(LaunchError, match="Another program has written"):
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
