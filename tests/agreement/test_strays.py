"""Callers that send nothing or nonsense to a job's ports. All of them are on loopback."""

import json
import queue
import resource
import socket
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
import torch.distributed as dist

import anyzero
from anyzero.mesh import store_server
from anyzero.mesh.coordinator import Coordinator
from anyzero.tools.launch.network import serve_store
from anyzero.zero.agreement.wire import Connection, Listener
from tests.agreement.test_errors import our_listeners, own_port
from tests.launch.support import wait_until
from tests.mesh.test_coordinator import regroup_on, tcp_store
from tests.support.fuzzing import SEEDS, mutations, within_caps
from tests.support.parity import Recipe, assert_matches_reference, run_steps, weights_of
from tests.support.ports import free_port
from tests.support.ranks import run_alone, run_ranks

LOOPBACK = "127.0.0.1"
NONSENSE = [b"", b"\0", b"\0\0\0\x20[", b"GET / HTTP/1.1\r\n\r\n"]

linux_only = pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts a socket's bytes")


@contextmanager
def strays(port, count, words=NONSENSE):
    with ExitStack() as stack:
        callers = []
        for number in range(count):
            callers.append(stack.enter_context(socket.create_connection((LOOPBACK, port), 30)))
            with suppress(ConnectionError):
                callers[-1].sendall(words[number % len(words)])
        yield callers


def is_hung_up_on(caller):
    with suppress(ConnectionError):
        return caller.recv(1) == b""
    return True


def train_and_save_in_a_crowd(folder):
    """Rank 1 makes the strays, and rank 0 has too few descriptors for them."""
    engine = Recipe().new_engine(3)
    port = Coordinator.of().broadcast(own_port(engine).port)
    if dist.get_rank() == 0:
        limit = psutil.Process().num_fds() + 50
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    with strays(port, 200 * dist.get_rank()):
        norms = run_steps(engine, range(3))
        engine.save_checkpoint(folder)
        if dist.get_rank() == 1:  # it borrows from rank 0, on a new connection
            engine(Recipe().batch(0, 0, 0))
        dist.barrier()
        assert threading.active_count() < 10
    return [(weights_of(engine), norms)]


def test_a_crowd_at_a_ranks_port_costs_it_nothing(tmp_path):
    env = {"ANYZERO_CPU_COLLECTIVES": "gloo"}
    assert_matches_reference(Recipe(), run_ranks(2, train_and_save_in_a_crowd, tmp_path, env=env))


def pester_the_launchers_store():
    store_server._GREETING_SECONDS = 0.5
    store = serve_store(LOOPBACK, 0)
    client = dist.TCPStore(LOOPBACK, store.port)
    descriptors = psutil.Process().num_fds()
    with strays(store.port, 40) as callers:
        client.set("key", "value")
        assert store.get("key") == b"value"
        assert all(is_hung_up_on(caller) for index, caller in enumerate(callers) if index % 4)
        wait_until(lambda: psutil.Process().num_fds() == descriptors + len(callers), 30)
    store_server._GREETING_SECONDS = 600
    with strays(store.port, 1) as [flood], pytest.raises(ConnectionError):
        for _ in range(1 << 10):
            flood.sendall(b"x" * 4096)
            time.sleep(0.01)
    assert client.get("key") == dist.TCPStore(LOOPBACK, store.port).get("key") == b"value"


@linux_only
def test_the_launchers_store_hangs_up_on_strays_and_on_no_client():
    run_alone(pester_the_launchers_store)


def crowd_the_store_of_rank_zero(port):
    rank = dist.get_rank()
    dist.destroy_process_group()
    anyzero.comm.process_group._SECONDS_BETWEEN_LOOKS = 0.1
    store_server._GREETING_SECONDS = 600
    if rank == 0:  # torch shares this server, where its own would listen on every interface
        listener = store_server.listen(LOOPBACK, port)
        _server = store_server.serve_at(listener, LOOPBACK, multi_tenant=True)
    anyzero.init_distributed(init_method=f"tcp://{LOOPBACK}:{port}", rank=rank, world_size=2)
    if rank == 0:
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    dist.barrier()
    with strays(port, 200 * rank, [b"\0"]):
        assert Coordinator.of().exchange(rank) == [0, 1]
        if rank == 0:
            wait_until(lambda: len(store_server._open_sockets(128)) < 64, 30)
        dist.barrier()


@linux_only
def test_a_store_in_rank_zero_gets_its_descriptors_back():
    run_ranks(2, crowd_the_store_of_rank_zero, free_port())


def meet_without_rank_zero():
    regroup_on(tcp_store())
    pair = dist.new_group([1, 2])
    if dist.get_rank():
        before = our_listeners()
        assert Coordinator.of(pair).exchange(dist.get_rank()) == [1, 2]
        assert our_listeners() == before
    dist.barrier()


def test_a_subgroups_own_store_closes_its_port():
    run_ranks(3, meet_without_rank_zero)


def framed(text):
    return len(text).to_bytes(4, "big") + text


def frames(seeds, good):
    pieces = [*rb'[ {"a": " \ud800 9 e400 , null'.split(), b"\xff", b"\0", "é".encode()]
    for seed in seeds:
        yield from map(framed, mutations(seed, good, pieces, count=100))
        yield from mutations(seed, framed(good), pieces, count=100)


def send_mutations(seeds):
    admitted, crashes = queue.SimpleQueue(), []
    threading.excepthook = crashes.append
    listener = Listener(LOOPBACK, lambda greeting, caller: admitted.put(greeting))
    with socket.create_server((LOOPBACK, 0)) as server:
        for data in frames(seeds, json.dumps(["0" * 64, 1]).encode()):
            with within_caps(), strays(listener.introduction.port, 1, [data]) as [caller]:
                with suppress(OSError):
                    caller.shutdown(socket.SHUT_WR)
                assert is_hung_up_on(caller)
            with within_caps(), strays(server.getsockname()[1], 1, [data[:30_000]]):
                receiver = Connection(server.accept()[0], timeout=30)
            with within_caps(), suppress(ConnectionError):
                receiver.receive()
            receiver.close()
    Connection.to(listener.introduction, "a rank", timeout=30)
    assert (admitted.get(timeout=30), crashes) == ("a rank", [])


@pytest.mark.parametrize("seeds", SEEDS)
def test_mutated_messages_admit_nobody_and_only_end_their_connection(seeds):
    run_alone(send_mutations, seeds)
