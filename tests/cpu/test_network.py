"""The all-gather and the reduce-scatter that the CPU backend makes of gloo's messages."""

import os
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from anyzero import get_accelerator
from anyzero.errors import CommunicationError
from anyzero_cpu import rendezvous
from tests.support.ranks import GLOO, SHARED_MEMORY, run_ranks

LONG = 300_001  # such a message goes in two pieces
PLACEMENTS = ["aabb", "abab", "aaab", "abcd", "abbc"]


def values_of(rank, call, length):
    return torch.randn(length, generator=torch.Generator().manual_seed(100 * call + rank))


def collectives_on(hosts):
    rendezvous.host_identity = lambda: ord(hosts[dist.get_rank()])
    collectives = get_accelerator().create_collectives()
    collectives.overlaps()
    return collectives


def interleave_calls(hosts):
    collectives, rank, ranks = collectives_on(hosts), dist.get_rank(), len(hosts)
    # The script's own message is under way throughout, and its collectives come in between.
    own_receive = dist.irecv(letter := torch.zeros(1), (rank - 1) % ranks)
    calls = []
    with ThreadPoolExecutor(1) as other_thread:
        for call, length in enumerate([LONG, 5, 5, LONG]):
            whole, shard = torch.zeros(ranks * length), values_of(rank, call, length)
            expected = torch.cat([values_of(other, call, length) for other in range(ranks)])
            handle = other_thread.submit(collectives.all_gather, whole, shard).result()
            calls.append((handle, whole, expected))
            dist.all_reduce(torch.zeros(1))
            terms = torch.stack([values_of(other, call, ranks * length) for other in range(ranks)])
            whole, mine = terms[rank].clone(), slice(rank * length, (rank + 1) * length)
            shard = whole[mine] if call % 2 else torch.zeros(length)
            calls.append((collectives.reduce_scatter(shard, whole), shard, terms.sum(0)[mine]))
            collectives.all_gather(torch.zeros(ranks * length), torch.ones(length))  # and dropped
    for handle, result, expected in 2 * (calls[2 * rank :] + calls[: 2 * rank])[:: (-1) ** rank]:
        handle.wait()
        torch.testing.assert_close(result, expected)
    dist.send(torch.tensor([rank + 1.0]), (rank + 1) % ranks)
    own_receive.wait()
    assert letter == (rank - 1) % ranks + 1


def shards_that_leave_the_host(hosts):
    collectives, rank, ranks = collectives_on(hosts), dist.get_rank(), len(hosts)
    whole, shard, counts, send = (
        torch.ones(ranks * 100),
        torch.ones(100),
        [],
        dist.ProcessGroup.send,
    )

    def counted(group, tensors, peer, tag):
        if hosts[peer] != hosts[rank]:
            counts[-1][hosts[peer]] += tensors[0].nbytes / shard.nbytes
        return send(group, tensors, peer, tag)

    with mock.patch.object(dist.ProcessGroup, "send", counted):
        counts.append(Counter())
        collectives.all_gather(whole, shard).wait()
        counts.append(Counter())
        collectives.reduce_scatter(shard, whole).wait()
    return counts


def try_each_placement():
    for hosts in PLACEMENTS:
        interleave_calls(hosts)
    return {hosts: shards_that_leave_the_host(hosts) for hosts in PLACEMENTS}


def test_calls_overlap_on_any_hosts_and_cross_each_link_once():
    results = run_ranks(4, try_each_placement, env=SHARED_MEMORY)
    for hosts in PLACEMENTS:
        for rank, result in enumerate(results):
            assert result[hosts][0] == dict.fromkeys(set(hosts) - {hosts[rank]}, 1)
    if sys.platform == "linux":  # a host's ranks first sum through shared memory
        assert [result["aabb"][1] for result in results] == [{"b": 1}] * 2 + [{"a": 1}] * 2


def sums_that_would_lose_digits():
    collectives, sums = get_accelerator().create_collectives(), []
    for dtype, large in [(torch.bfloat16, 2**8), (torch.float16, 2**11), (torch.float64, 2**40)]:
        whole = torch.full((3,), large if dist.get_rank() == 0 else 1, dtype=dtype)
        collectives.reduce_scatter(shard := whole.new_zeros(1), whole).wait()
        sums.append(shard.item() - large)
    return sums


def test_sums_are_in_fp32_at_least():
    assert run_ranks(3, sums_that_would_lose_digits, env=GLOO) == [[2, 2, 2]] * 3


def move_one_element_of_a_column():
    collectives, whole = get_accelerator().create_collectives(), torch.zeros(2)
    column = torch.full((1, 3), dist.get_rank() + 1.0)[:, 0]  # contiguous, with a stride of 3
    collectives.all_gather(whole, column).wait()
    collectives.reduce_scatter(column, whole).wait()
    return whole.tolist(), column.item()


def test_a_single_element_may_have_any_stride():
    assert run_ranks(2, move_one_element_of_a_column, env=GLOO) == [([1, 2], 2), ([1, 2], 4)]


def press_ctrl_c_in_a_wait():
    collectives, whole, rank = collectives_on("abc"), torch.zeros(3), dist.get_rank()
    time.sleep([0, 0.6, 0.3][rank])
    handle = collectives.all_gather(whole, torch.ones(1))
    if rank == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            handle.wait()
            time.sleep(10)
    else:
        handle.wait()
    return whole.tolist()


def test_ctrl_c_leaves_no_message_under_way():
    assert run_ranks(3, press_ctrl_c_in_a_wait, env=GLOO, timeout=30) == [[1, 1, 1]] * 3


def leave_without_waiting():
    group = dist.new_group()
    collectives, whole = get_accelerator().create_collectives(), torch.zeros(2, LONG)
    collectives.overlaps(group)
    if dist.get_rank() == 0:
        time.sleep(0.3)
        collectives.all_gather(whole, torch.ones(LONG), group).wait()
        return whole.sum(1).tolist()
    collectives.all_gather(whole, torch.ones(LONG), group)
    collectives.close()
    dist.destroy_process_group(group)
    del group
    os._exit(0)


def test_a_rank_that_leaves_without_waiting_still_does_its_part():
    assert run_ranks(2, leave_without_waiting, env=GLOO)[0] == [LONG, LONG]


def die_in_mid_message():
    collectives, whole = collectives_on("ab"), torch.zeros(2, 32 << 20)
    rank = dist.get_rank()
    handle = collectives.all_gather(whole, whole[rank].fill_(1))
    if rank == 1:
        while not whole[0, 0]:
            pass
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(CommunicationError, match="The all-gather failed on rank 0"):
        handle.wait()


def test_a_rank_that_dies_in_mid_message_is_noticed():
    run_ranks(2, die_in_mid_message, env=GLOO, may_die=[1], timeout=30)


def wait_for_an_absent_rank():
    group = dist.new_group(timeout=timedelta(seconds=2))
    collectives = get_accelerator().create_collectives()
    collectives.overlaps(group)
    if dist.get_rank() == 0:
        with pytest.raises(CommunicationError, match=r"reduce-scatter failed.*Timed out"):
            collectives.reduce_scatter(torch.zeros(1), torch.zeros(2), group).wait()
    dist.barrier()


def test_a_wait_ends_at_the_groups_timeout():
    run_ranks(2, wait_for_an_absent_rank, env=GLOO, timeout=30)
