"""The coordinator on real ranks, which meet at a TCP store that rank 0 serves on loopback."""

import gc
import os
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import psutil
import pytest
import torch.distributed as dist

from anyzero.errors import CommunicationError, ConfigError
from anyzero.hal.collectives.interface import collective_timeout, set_collective_timeout
from anyzero.mesh import coordinator, store_channel
from anyzero.mesh.coordinator import Coordinator
from tests.support.ranks import run_ranks
from tests.support.scenarios import run_scenarios

RANKS = 3


def tcp_store():
    """A new, empty store in rank 0's process."""
    store = None
    if dist.get_rank() == 0:
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    dist.broadcast_object_list(ports := [store and store.port])
    return store or dist.TCPStore("127.0.0.1", ports[0])


def coordinator_on(store):
    return Coordinator.on_store(store, dist.get_rank(), dist.get_world_size())


def coordinator_across_hosts(store):
    """One whose ranks cannot see each other's processes."""
    real = store_channel.this_host
    store_channel.this_host = lambda: real()._replace(processes=f"host {dist.get_rank()}")
    try:
        return coordinator_on(store)
    finally:
        store_channel.this_host = real


def regroup_on(store):
    """Replace the default group by one that met at this store."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("gloo", rank=rank, world_size=ranks, store=store)


@contextmanager
def timeout_of(seconds):
    before = collective_timeout()
    set_collective_timeout(timedelta(seconds=seconds))
    try:
        yield
    finally:
        set_collective_timeout(before)


def failure_of(call, *arguments):
    with pytest.raises(CommunicationError) as caught:
        call(*arguments)
    return str(caught.value)


def key_count(store):
    dist.barrier()
    keys = store.num_keys()
    dist.barrier()
    return keys


def wait_for_exit(pid):
    while psutil.pid_exists(pid):
        time.sleep(0.01)


# ---- Scenarios that every rank survives ----------------------------------------------------------


def values_arrive_in_the_order_of_the_ranks(store):
    ranks = coordinator_on(store)
    for turn in range(20):
        time.sleep(random.random() / 200)
        assert ranks.exchange({"é": [turn, ranks.rank]}) == [{"é": [turn, r]} for r in range(RANKS)]
    assert ranks.broadcast(f"from {ranks.rank}", source=2) == "from 2"
    assert ranks.run(lambda: -ranks.rank) == [0, -1, -2]


def one_ranks_error_is_raised_on_all(store):
    ranks, own = coordinator_on(store), KeyError("gone")
    with pytest.raises((KeyError, ConfigError)) as caught, ranks.failing_together():
        if ranks.rank == 1:
            raise own
    if ranks.rank == 1:
        assert caught.value is own
    else:
        assert str(caught.value) == "Rank 1 could not start. KeyError: 'gone'"

    def explain(failures, own):
        return OSError([(each.rank, each.is_a(ArithmeticError)) for each in failures])

    with pytest.raises(OSError, match=r"\[\(0, True\), \(2, True\)\]"):
        ranks.run(lambda: 1 / (ranks.rank % 2), explain)
    assert ranks.exchange(ranks.rank) == [0, 1, 2]


def the_first_difference_is_named_on_all(store):
    ranks = coordinator_on(store)
    ranks.require_same(["a", "b"], "")
    with pytest.raises(ConfigError, match=r"rank 0 has b, but rank 2 has nothing more\. Mend it"):
        ranks.require_same(["a"] if ranks.rank == 2 else ["a", "b"], "Mend it.")


def ranks_in_different_calls_all_raise(store):
    ranks = coordinator_on(store)
    call = partial(ranks.run, int) if ranks.rank == 2 else partial(ranks.exchange, [0, None])
    assert "but rank 2 is in a check for failures" in failure_of(call)


def a_message_may_be_larger_than_the_store_allows(store):
    def text(rank):  # it compresses to more than 8 MiB
        return random.Random(rank).randbytes(9 << 20).hex() if rank == 1 else ""

    ranks = coordinator_on(store)
    before = key_count(store)
    is_intact = ranks.exchange(text(ranks.rank)) == [text(rank) for rank in range(RANKS)]
    assert is_intact
    assert key_count(store) == before


def threads_keep_apart_and_leave_no_keys(store):
    ranks = coordinator_on(store)

    def talk(ranks, word):
        with ranks.without_timeout():
            time.sleep(0.4 * (ranks.rank == 1))  # long enough for heartbeats to be sent and read
            for turn in range(10):
                assert ranks.exchange([word, turn]) == [[word, turn]] * RANKS

    def talk_on_three_threads():
        with ThreadPoolExecutor() as pool:
            jobs = [pool.submit(talk, ranks.for_thread(), word) for word in "ab"]
            talk(ranks, "main")
        for job in jobs:
            job.result()
        return key_count(store)

    assert talk_on_three_threads() == talk_on_three_threads()


def a_rank_that_stays_away_is_named_on_all(store):
    for absent in 0, 2:
        ranks = coordinator_on(store)
        with timeout_of(0.5):
            if ranks.rank != absent:
                assert f"Rank {absent} did not join" in failure_of(ranks.exchange, "early")
        dist.barrier()
        # The late rank must not succeed alone, nor pair with the others' next call.
        assert f"Rank {absent} did not join" in failure_of(ranks.exchange, "late")


def a_slow_rank_is_awaited_while_it_sends_heartbeats(store):
    ranks = coordinator_across_hosts(store)
    with timeout_of(0.2), ranks.without_timeout():
        time.sleep(store_channel.SILENCE_SECONDS + 1 if ranks.rank == 2 else 0)
        assert ranks.exchange(ranks.rank) == [0, 1, 2]


def a_groups_own_long_timeout_counts(store):
    store.set_timeout(timedelta(hours=2))
    ranks = coordinator_on(store)
    with timeout_of(0.1):
        time.sleep(0.7 * (ranks.rank == 1))
        assert ranks.exchange(ranks.rank) == [0, 1, 2]


def a_value_that_cannot_be_sent_fails_on_all(store):
    ranks = coordinator_on(store)
    if ranks.rank == 1:
        with pytest.raises(TypeError):
            ranks.run(object)
    assert "Rank 1 raised TypeError" in failure_of(ranks.run, int)


def an_interrupted_wait_fails_on_all(store):
    ranks = coordinator_on(store)
    if ranks.rank == 1:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            ranks.exchange("interrupted")
    dist.barrier()
    assert "Rank 1 raised KeyboardInterrupt" in failure_of(ranks.exchange, "next")


def one_ranks_alarm_ends_every_wait(store):
    def alarm():
        raise CommunicationError("Rank 2 is known to be lost.")

    ranks = coordinator_on(store)
    if ranks.rank == 1:
        ranks.set_alarm(alarm)
    if ranks.rank != 2:
        assert failure_of(ranks.exchange, 0) == "Rank 2 is known to be lost."


def an_earlier_jobs_keys_mislead_nobody(store):
    """Each time, one rank of the earlier job had waited in vain for the others to start."""
    for early in range(RANKS):
        if dist.get_rank() == early:
            with timeout_of(0.1):
                assert "did not join" in failure_of(coordinator_on, store)
        dist.barrier()
        time.sleep(0.2 * (dist.get_rank() == early))
        assert coordinator_on(store).exchange(dist.get_rank()) == [0, 1, 2]


def each_group_has_one_coordinator(_):
    low, high = dist.new_group([0, 1]), dist.new_group([1, 2])
    assert Coordinator.of() is Coordinator.of(dist.group.WORLD)
    for group, members in (low, [0, 1]), (high, [1, 2]):
        if dist.get_rank() in members:
            ranks = Coordinator.of(group)
            assert (ranks.rank, ranks.size) == (members.index(dist.get_rank()), 2)
            assert ranks.exchange(dist.get_rank()) == members
            assert Coordinator.of(group) is ranks
    assert Coordinator.of().exchange(dist.get_rank()) == [0, 1, 2]


def on_a_new_store(scenario):
    store_channel.SILENCE_SECONDS, store_channel._HEARTBEAT_SECONDS = 2, 0.1
    store = tcp_store()
    scenario(store)
    dist.barrier()  # rank 0 keeps the store until all have finished


def test_ranks_that_stay_alive(subtests):
    scenarios = [
        values_arrive_in_the_order_of_the_ranks,
        one_ranks_error_is_raised_on_all,
        the_first_difference_is_named_on_all,
        ranks_in_different_calls_all_raise,
        a_message_may_be_larger_than_the_store_allows,
        threads_keep_apart_and_leave_no_keys,
        a_rank_that_stays_away_is_named_on_all,
        a_slow_rank_is_awaited_while_it_sends_heartbeats,
        a_groups_own_long_timeout_counts,
        a_value_that_cannot_be_sent_fails_on_all,
        an_interrupted_wait_fails_on_all,
        one_ranks_alarm_ends_every_wait,
        an_earlier_jobs_keys_mislead_nobody,
        each_group_has_one_coordinator,
    ]
    named = {each.__name__: partial(on_a_new_store, each) for each in scenarios}
    run_scenarios(subtests, partial(run_ranks, RANKS), named, timeout=240)


def test_a_program_that_is_alone_needs_no_store():
    alone = Coordinator.alone()
    with alone.without_timeout():
        assert alone.for_thread().exchange((1, 2)) == [[1, 2]]
    with pytest.raises(ZeroDivisionError):
        alone.run(lambda: 1 / 0)


# ---- Ranks that end ------------------------------------------------------------------------------


def lose_rank_two_and_then_the_store():
    store_channel.SILENCE_SECONDS, store_channel._HEARTBEAT_SECONDS = 2, 0.1
    store = tcp_store()
    one_host, also_one_host = coordinator_on(store), coordinator_on(store)
    several_hosts, unused = coordinator_across_hosts(store), coordinator_across_hosts(store)
    dist.barrier()
    if dist.get_rank() == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    assert "Rank 2 died or left" in failure_of(one_host.exchange, 0)
    if dist.get_rank() == 1:  # it needs no word from rank 0, which may be busy
        assert "Rank 2 died or left" in failure_of(also_one_host.exchange, 0)
    with several_hosts.without_timeout():
        assert "Rank 2 died or fell silent" in failure_of(several_hosts.exchange, 0)
    if dist.get_rank() == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return failure_of(unused.exchange, 0)


def test_no_rank_waits_for_a_dead_one():
    results = run_ranks(RANKS, lose_rank_two_and_then_the_store, may_die=[0, 2])
    assert "Rank 1 has lost the store" in results[1]


def go_on_without_rank_zero():
    regroup_on(tcp_store())
    pair, pair_on_two_hosts = dist.new_group([1, 2]), dist.new_group([1, 2])
    if dist.get_rank():
        ranks = Coordinator.of(pair)
        # Rank 2 could not reach rank 1's loopback address, so they stay with the job's store.
        host = coordinator.this_host()._replace(network=f"host {dist.get_rank()}")
        coordinator.this_host = lambda: host
        assert Coordinator.of(pair_on_two_hosts).exchange(dist.get_rank()) == [1, 2]
    pids = Coordinator.of().exchange(os.getpid())
    if dist.get_rank() == 0:
        os._exit(0)
    wait_for_exit(pids[0])
    return ranks.exchange(dist.get_rank())


def test_a_subgroup_outlives_the_rank_that_serves_the_jobs_store():
    assert run_ranks(RANKS, go_on_without_rank_zero) == [None, [1, 2], [1, 2]]


def finish_on_a_thread_after_the_group_is_destroyed(folder):
    regroup_on(tcp_store())
    rank, ranks = dist.get_rank(), Coordinator.of()
    branch, destroyed = ranks.for_thread(), threading.Event()
    if rank == 2:  # it reads late, when rank 0 would be ready to exit with the store
        read = branch._channel._get
        branch._channel._get = lambda keys: time.sleep(0.5) or read(keys)

    def finish():
        destroyed.wait()
        (folder / str(rank)).write_text(str(branch.exchange(rank)))

    thread = threading.Thread(target=finish)
    thread.start()
    dist.barrier()
    dist.destroy_process_group()
    gc.collect()
    destroyed.set()
    assert "was destroyed" in failure_of(ranks.exchange, 0)
    thread.join()
    os._exit(0)


def test_a_thread_outlives_the_group_and_rank_zero_outlasts_its_readers(tmp_path):
    run_ranks(RANKS, finish_on_a_thread_after_the_group_is_destroyed, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["[0, 1, 2]"] * RANKS


def start_without_rank_one(connected):
    if dist.get_rank() == 1:
        while not connected.exists():  # or rank 0 might fail sooner, in init_process_group
            time.sleep(0.01)
        os._exit(3)
    connected.touch()
    with pytest.raises(CommunicationError, match="one of them died"):
        Coordinator.of()


def test_a_rank_that_dies_before_the_first_call_is_not_waited_for(tmp_path):
    run_ranks(2, start_without_rank_one, tmp_path / "connected", may_die=[1])
