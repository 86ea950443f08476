"""Uneven all-to-alls and batches of messages, on each way in which ranks can meet."""

import os
import random
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from anyzero import get_accelerator
from anyzero.errors import CommunicationError
from anyzero.hal.collectives import DONE, Kind, TorchCollectives
from tests.support.hosts import pretend_hosts_have
from tests.support.ranks import SHARED_MEMORY, TRANSPORTS, run_ranks
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")


def connected():
    collectives = get_accelerator().create_collectives()
    collectives.all_reduce(torch.zeros(1, device=get_accelerator().current_device_name())).wait()
    return collectives


class BlockingPlugin(TorchCollectives):
    """A plugin that knows only of `start`, and whose send waits until the peer receives."""

    def __init__(self):
        self.kinds = set()

    def start(self, call):
        self.kinds.add(call.kind)
        super().start(call).wait()
        return DONE


def message(sender, receiver, length):
    return (torch.arange(length, dtype=torch.int32) + 1000 * sender + receiver).view(-1, 1)


def every_rank_sends_to_every_rank(collectives=None):
    collectives, device = collectives or connected(), get_accelerator().current_device_name()
    rank, peers = dist.get_rank(), range(dist.get_world_size())
    for lengths in ([0, 0, 0], [17, 1, 0], [0, 3, 100_001]):  # the last takes several rounds
        rows = [[(i + 1) * lengths[(i + j) % 3] for j in peers] for i in peers]
        sent = [message(rank, peer, rows[rank][peer]).to(device) for peer in peers]
        wanted = torch.cat([message(peer, rank, rows[peer][rank]) for peer in peers])
        sizes = [row[rank] for row in rows]

        output, input = torch.zeros_like(wanted, device=device), torch.cat(sent)
        collectives.all_to_all_uneven(output, input, sizes, rows[rank]).wait()
        assert torch.equal(output.cpu(), wanted)

        places = output.zero_().split(sizes)
        batch = [list(zip(tensors, peers, strict=True)) for tensors in (sent, places)]
        collectives.send_and_receive(*batch).wait()
        assert torch.equal(output.cpu(), wanted)


def sends_return_before_the_peer_arrives():
    """Each is followed by a collective, which could not happen if a send waited."""
    collectives, device = connected(), get_accelerator().current_device_name()
    lengths = [3, 1_000_003, *range(1, 2000, 19), 2_000_000, 5]
    tensors = [message(n, 0, length).to(device) for n, length in enumerate(lengths)]
    handles = []
    if dist.get_rank() == 0:
        handles = [collectives.send_and_receive([(tensor, 1)], []) for tensor in tensors]
    collectives.all_reduce(torch.zeros(1, device=device)).wait()
    if dist.get_rank() == 1:
        handles = [collectives.send_and_receive([], [(tensor.zero_(), 0)]) for tensor in tensors]
    for handle in reversed(handles):
        handle.wait()
    for n, tensor in enumerate(tensors):
        assert torch.equal(tensor.cpu(), message(n, 0, len(tensor)))


def a_message_arrives_while_its_sender_does_something_else():
    collectives, device = connected(), get_accelerator().current_device_name()
    tensor, handle = torch.full([1 << 20], dist.get_rank(), device=device), DONE
    if dist.get_rank() == 0:
        handle = collectives.send_and_receive([(tensor, 1)], [])
    elif dist.get_rank() == 1:
        collectives.send_and_receive([], [(tensor, 0)]).wait()
        assert not tensor.cpu().any()
    dist.barrier()
    handle.wait()


def a_long_stream_of_messages_of_any_size():
    """The sender runs ahead by chance, so rings wrap round and grow while they are being read."""
    collectives, device = connected(), get_accelerator().current_device_name()
    draw, handles = random.Random(1), []
    for n in range(150):
        wanted = message(n, 0, draw.randrange(1, 300 * (n + 1)))
        if dist.get_rank() == 0:
            handles.append(collectives.send_and_receive([(wanted.to(device), 1)], []))
        elif dist.get_rank() == 1:
            place = torch.empty_like(wanted, device=device)
            collectives.send_and_receive([], [(place, 0)]).wait()
            assert torch.equal(place.cpu(), wanted)
    for handle in handles:
        handle.wait()


def a_plugin_gets_only_the_calls_that_it_knows():
    every_rank_sends_to_every_rank(plugin := BlockingPlugin())
    assert plugin.kinds == {Kind.SEND, Kind.RECEIVE}


def torchs_own_calls():
    every_rank_sends_to_every_rank(TorchCollectives())


def bad_arguments():
    collectives, rank, x = connected(), dist.get_rank(), torch.zeros(3, 2)
    for sizes in ([3], [1, 1, 2], [4, -1, 0]):
        with pytest.raises(ValueError, match="input_sizes must divide the rows"):
            collectives.all_to_all_uneven(x.clone(), x, [1, 1, 1], sizes)
    with pytest.raises(ValueError, match="sends itself 2 elements, and expects 1"):
        collectives.all_to_all_uneven(torch.zeros(3), x, [1, 1, 1], [1, 1, 1])
    with pytest.raises(ValueError, match="must receive in the same batch"):
        collectives.send_and_receive([(x, rank)], [])
    with pytest.raises(ValueError, match="no rank 3"):
        collectives.send_and_receive([], [(x, 3)])
    with pytest.raises(ValueError, match="contiguous"):
        collectives.send_and_receive([(x.T, 0)], [])


ANYWHERE = [
    every_rank_sends_to_every_rank,
    sends_return_before_the_peer_arrives,
    a_message_arrives_while_its_sender_does_something_else,
    a_long_stream_of_messages_of_any_size,
]
ON_THE_HOST = [a_plugin_gets_only_the_calls_that_it_knows, torchs_own_calls, bad_arguments]


@pytest.mark.parametrize(
    ("setup", "without", "scenarios"),
    [
        ("shm", None, ANYWHERE),
        ("gloo", None, ANYWHERE + ON_THE_HOST),
        ("sim", None, ANYWHERE),
        ("sim", "collectives", ANYWHERE[:1]),
    ],
    ids=["shm", "gloo", "sim", "staged"],
)
def test_messages_arrive(subtests, setup, without, scenarios):
    env = {"ANYZERO_SIM_WITHOUT": without}
    run_scenarios(subtests, partial(run_on, setup, 3), scenarios, env=env, timeout=60)


def on_two_hosts():
    pretend_hosts_have(2)
    every_rank_sends_to_every_rank()


@linux_only
def test_a_batch_may_have_peers_on_this_host_and_on_another():
    run_ranks(4, on_two_hosts, env=SHARED_MEMORY)


def receive_from_a_rank_that_is_killed():
    collectives, last_words = connected(), torch.full([4], dist.get_rank())
    if dist.get_rank() == 1:
        collectives.send_and_receive([(last_words, 0)], []).wait()
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    collectives.send_and_receive([], [(last_words, 1)]).wait()
    assert last_words.tolist() == [1] * 4
    handle = collectives.send_and_receive([], [(last_words, 1)])
    with pytest.raises(RuntimeError):  # gloo's barrier may be the first to notice
        dist.barrier()
        dist.barrier()
    with pytest.raises(CommunicationError, match=r"rank 1 (died|failed)"):
        handle.wait()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_dead_sender_is_named(transport):
    # The wait would last half an hour, so returning at all shows that it noticed.
    run_ranks(
        2, receive_from_a_rank_that_is_killed, env=TRANSPORTS[transport], may_die=[1], timeout=30
    )


def sizes_that_disagree():
    rank = dist.get_rank()
    with pytest.raises(CommunicationError, match=f"rank {1 - rank} sent 4 bytes, where 8 were"):
        connected().send_and_receive(
            [(torch.ones(1), 1 - rank)], [(torch.ones(2), 1 - rank)]
        ).wait()
    expected = [1, 2] if rank == 0 else [2, 1]
    with pytest.raises(CommunicationError, match=r"all-to-all, but .* 4 bytes, where 8 were"):
        connected().all_to_all_uneven(torch.ones(3), torch.ones(2), expected, [1, 1])


def an_all_to_all_too_large_for_the_caches():
    rank, rows = dist.get_rank(), 1_100_001
    output = torch.zeros(2 * rows + 1, 1, dtype=torch.int32)[1:]
    connected().all_to_all(output, torch.cat([message(rank, to, rows) for to in (0, 1)])).wait()
    assert torch.equal(output, torch.cat([message(sender, rank, rows) for sender in (0, 1)]))


def bytes_of_the_channel():
    files = (file for file in Path("/proc/self/fd").iterdir() if file.exists())
    return sum(512 * file.stat().st_blocks for file in files if "anyzero-" in str(file.readlink()))


def memory_follows_what_is_outstanding():
    collectives, peer, sizes = connected(), 1 - dist.get_rank(), []
    for length in [1 << 16, 1 << 18, 1 << 20, *[1 << 20] * 8]:
        tensor = torch.ones(length, dtype=torch.uint8)
        collectives.send_and_receive([(tensor, peer)], [(tensor.clone(), peer)]).wait()
        dist.barrier()
        sizes.append(bytes_of_the_channel())
        dist.barrier()
    assert 0 < sizes[-1] - sizes[0] < 2 << 20, "a ring was outgrown and kept, or was not reused"


def a_rank_with_no_core_of_its_own_sleeps():
    os.environ["LOCAL_WORLD_SIZE"] = "100000"
    collectives, tensor = connected(), torch.ones(1)
    if dist.get_rank() == 0:
        time.sleep(0.2)
        collectives.send_and_receive([(tensor, 1)], []).wait()
    else:
        before = time.thread_time()
        collectives.send_and_receive([], [(tensor, 0)]).wait()
        assert time.thread_time() - before < 0.05


@linux_only
def test_particulars_of_shared_memory(subtests):
    scenarios = [
        sizes_that_disagree,
        an_all_to_all_too_large_for_the_caches,
        memory_follows_what_is_outstanding,
        a_rank_with_no_core_of_its_own_sleeps,
    ]
    run_scenarios(subtests, partial(run_on, "shm", 2), scenarios, timeout=60)
