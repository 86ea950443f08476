"""Ranks that freeze or die where no other can see them, and jobs that are suspended as a whole."""

import os
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero.errors import CheckpointError, CommunicationError
from anyzero.mesh import store_channel
from anyzero.mesh.coordinator import Coordinator
from anyzero.zero.agreement import client, joining
from anyzero.zero.agreement.wire import Connection, Introduction, Listener
from tests.agreement.test_errors import IN_LOCKSTEP, our_listeners
from tests.checkpoint.faults import file_calls, kill
from tests.launch.support import wait_until
from tests.mesh.test_coordinator import coordinator_on, regroup_on, tcp_store, timeout_of
from tests.support.models import tokens_for
from tests.support.parity import Recipe, assert_matches_reference, run_steps, weights_of
from tests.support.ranks import GLOO, SHARED_MEMORY, run_alone, run_ranks


def suspend(pids, seconds):
    listed = " ".join(map(str, pids))
    subprocess.run(["sh", "-c", f"kill -STOP {listed}; sleep {seconds}; kill -CONT {listed}"])


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def wait_for_a_frozen_rank_zero(folder):
    """The store and the board are both in rank 0."""
    regroup_on(tcp_store())
    engine = Recipe(extra_config={"checkpoint": {"background": True}}).new_engine(3)
    other = coordinator_on(tcp_store())
    pid = other.broadcast(os.getpid())
    thawed = folder / "thawed"
    with file_calls(None if dist.get_rank() else 0, lambda: wait_until(thawed.exists)):
        engine.save_checkpoint(folder / "saved")
        if dist.get_rank() == 0:
            with pytest.raises(CheckpointError, match="Rank 1 gave up on the store"):
                engine.wait_for_checkpoint()
            dist.barrier()
            return
    store_channel.SILENCE_SECONDS = store_channel._ANSWER_SECONDS = 0.5
    client._SILENT_BOARD_SECONDS = 0
    with frozen(pid), timeout_of(0.5):
        with pytest.raises(CheckpointError, match=r"not answered for 0\.5 s.* is frozen"):
            engine.wait_for_checkpoint()
        with pytest.raises(CommunicationError, match=r"not answered for 0\.5 s.* is frozen"):
            other.exchange(0)
        with pytest.raises(CommunicationError, match=r"rank 0 has not answered for 0\.5 s"):
            engine(tokens_for(0, 0, 0))
    thawed.touch()
    dist.barrier()


def test_waits_for_a_frozen_rank_zero_end_by_the_timeout(tmp_path):
    run_ranks(2, wait_for_a_frozen_rank_zero, tmp_path, env=GLOO)


def join_a_store_that_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as frozen_store:
        where = f"tcp://127.0.0.1:{frozen_store.getsockname()[1]}"
        with pytest.raises(CommunicationError, match=r"not answered for 1 s\. Check that rank 0"):
            anyzero.init_distributed(
                init_method=where, rank=1, world_size=2, timeout=timedelta(seconds=1)
            )


def test_a_rank_zero_that_froze_at_the_start_is_not_awaited_for_ever():
    run_alone(join_a_store_that_never_answers)


def be_suspended_in_every_wait():
    """Rank 0 waits in each on a thread of its own, for longer than the timeout by the clock."""
    regroup_on(tcp_store())
    engine, ranks = Recipe().new_engine(3), Coordinator.of()
    pids, plain, beating = ranks.exchange(os.getpid()), ranks.for_thread(), ranks.for_thread()
    resumed = threading.Event()
    listener = Listener("127.0.0.1", lambda _, caller: caller.send(resumed.wait()))
    line = Connection.to(Introduction(*ranks.broadcast(listener.introduction, 1)), "", timeout=3)
    store_channel.SILENCE_SECONDS, store_channel._HEARTBEAT_SECONDS = 3, 0.1
    with timeout_of(3), beating.without_timeout(), ThreadPoolExecutor() as pool:
        collectives, total = anyzero.get_accelerator().create_collectives(), torch.ones(1)
        assert collectives.shared_memory()
        heard = pool.submit(line.receive)
        if dist.get_rank() == 1:
            time.sleep(0.4)
            suspend(pids, 3.5)
            time.sleep(0.4)
        resumed.set()
        waits = [pool.submit(each.exchange, "x") for each in (plain, beating)]
        reduced = pool.submit(collectives.all_reduce, total)
        norms = run_steps(engine, [0])
        reduced.result().wait()
        assert [wait.result() for wait in waits] == [["x", "x"]] * 2
        assert (heard.result(), total.item()) == (True, 2)
    norms += run_steps(engine, [1, 2])
    return [(weights_of(engine), norms)]


def test_a_job_that_was_suspended_as_a_whole_goes_on():
    assert_matches_reference(Recipe(), run_ranks(2, be_suspended_in_every_wait, env=SHARED_MEMORY))


def pause_and_then_die_on_another_host(folder):
    host = joining.this_host()._replace(processes=f"host {dist.get_rank()}")
    joining.this_host = store_channel.this_host = lambda: host
    store_channel.SILENCE_SECONDS = 0.2
    before = our_listeners()
    engine = IN_LOCKSTEP.new_engine(2)
    wait_until(lambda: our_listeners() == before, 30)
    when = 0 if dist.get_rank() == 2 else None
    with file_calls(when, lambda: suspend([os.getpid()], 1)):
        engine.save_checkpoint(folder, "paused")
    with file_calls(when, kill), pytest.raises(CommunicationError, match="Rank 2 died or left"):
        engine.save_checkpoint(folder, "dead")


def test_in_lockstep_a_save_waits_for_a_paused_rank_and_not_for_a_dead_one(tmp_path):
    run_ranks(3, pause_and_then_die_on_another_host, tmp_path, env=GLOO, may_die=[2])
    assert (tmp_path / "latest").read_text() == "paused"
