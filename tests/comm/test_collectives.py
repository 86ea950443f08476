"""The CPU backend's collectives, on real ranks, over shared memory and over gloo."""

import errno
import itertools
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from anyzero import get_accelerator
from anyzero.comm import Reduction, Term
from tests.support.hosts import pretend_hosts_have
from tests.support.ranks import SHARED_MEMORY, TRANSPORTS, run_ranks

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64]
LENGTHS = [0, 1, 17, 4099, 300_001]  # the last takes several rounds


def contribution(rank, length, dtype):
    """Small whole numbers, whose sums are exact in any dtype and any order."""
    return ((torch.arange(length) * (rank + 2) + rank) % 31).to(dtype)


def check_everything(group=None):
    collectives = get_accelerator().create_collectives()
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    for dtype, length, in_place in itertools.product(DTYPES, LENGTHS, [False, True]):
        parts = torch.stack([contribution(r, length, dtype) for r in range(ranks)])
        wholes = torch.stack([contribution(r, length * ranks, dtype) for r in range(ranks)])
        mine = slice(rank * length, (rank + 1) * length)

        whole = torch.zeros_like(wholes[0])
        shard = whole[mine].copy_(parts[rank]) if in_place else parts[rank].clone()
        collectives.all_gather(whole, shard, group).wait()
        assert torch.equal(whole, parts.flatten())

        whole = wholes[rank].clone()
        shard = whole[mine] if in_place else torch.zeros_like(parts[0])
        collectives.reduce_scatter(shard, whole, group).wait()
        assert torch.equal(shard, wholes.sum(0)[mine])

        reduction = Reduction.SUM if in_place else Reduction.MAX
        tensor = parts[rank].clone()
        collectives.all_reduce(tensor, group, reduction).wait()
        assert torch.equal(tensor, parts.sum(0) if in_place else parts.amax(0))

        tensor = parts[rank].clone()
        collectives.broadcast(tensor, ranks - 1, group).wait()
        assert torch.equal(tensor, parts[-1])

    received = torch.zeros(ranks)
    collectives.all_to_all(received, torch.arange(ranks) + 10.0 * rank, group).wait()
    assert received.tolist() == [10 * sender + rank for sender in range(ranks)]
    if ranks > 1:
        sent = collectives.send(torch.tensor([rank]), (rank + 1) % ranks, group)
        collectives.receive(message := torch.tensor([-1]), (rank - 1) % ranks, group).wait()
        sent.wait()
        assert message == (rank - 1) % ranks
    collectives.barrier(group).wait()
    return "gloo" if collectives.overlaps(group) else "shm"


@pytest.mark.parametrize("transport", [pytest.param("shm", marks=linux_only), "gloo"])
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_collective(ranks, transport):
    assert run_ranks(ranks, check_everything, env=TRANSPORTS[transport]) == [transport] * ranks


def check_a_subgroup():
    group = dist.new_group([1, 2])
    return check_everything(group) if dist.get_rank() else None


@linux_only
def test_a_subgroup_has_its_own_shared_memory():
    assert run_ranks(3, check_a_subgroup, env=SHARED_MEMORY) == [None, "shm", "shm"]


def check_two_hosts():
    pretend_hosts_have(2)
    check_everything()


@linux_only
def test_every_collective_on_two_hosts():
    run_ranks(4, check_two_hosts, env=SHARED_MEMORY, timeout=300)


def sum_that_bf16_would_lose():
    tensor = torch.tensor([256.0 if dist.get_rank() == 0 else 1.0], dtype=torch.bfloat16)
    get_accelerator().create_collectives().all_reduce(tensor).wait()
    return tensor.item()


@linux_only
def test_shared_memory_sums_in_fp32():
    assert run_ranks(3, sum_that_bf16_would_lose, env=SHARED_MEMORY) == [258] * 3


def sum_despite(obstacle):
    patches = {
        "no room": mock.patch("os.posix_fallocate", side_effect=OSError(errno.ENOSPC, "full")),
        "another host": mock.patch.object(Path, "readlink", return_value=Path("/dev/null")),
        "one rank opts out": mock.patch.dict(
            os.environ, TRANSPORTS["gloo" if dist.get_rank() else "shm"]
        ),
    }
    with patches[obstacle]:
        collectives = get_accelerator().create_collectives()
        collectives.all_reduce(tensor := torch.ones(1)).wait()
    left = "anyzero-" in Path("/proc/self/maps").read_text()
    return tensor.item(), collectives.overlaps(), left


@linux_only
@pytest.mark.parametrize("obstacle", ["no room", "another host", "one rank opts out"])
def test_all_ranks_use_gloo_if_any_cannot_share_memory(obstacle):
    assert run_ranks(2, sum_despite, obstacle, env=SHARED_MEMORY) == [(2, True, False)] * 2


def make_bad_calls():
    collectives = get_accelerator().create_collectives()
    with pytest.raises(ValueError, match="Expected 2 x 3 elements"):
        collectives.all_gather(torch.zeros(5), torch.zeros(3))
    with pytest.raises(TypeError, match="float32"):
        collectives.reduce_scatter(torch.zeros(2).half(), torch.zeros(4))
    with pytest.raises(ValueError, match="contiguous"):
        collectives.all_reduce(torch.zeros(4)[::2])
    for starts in ([2, 0], [0, 1], [7]) if collectives.shared_memory() else ():
        with pytest.raises(ValueError, match="out of order, or ends past"):
            terms = [Term(start, torch.zeros(2)) for start in starts]
            collectives.shared_memory().reduce_scatter(torch.zeros(4), terms)
    with pytest.raises(ValueError, match="no rank 2"):
        collectives.broadcast(torch.zeros(4), 2)


def test_bad_arguments_are_refused_before_anything_is_sent():
    run_ranks(2, make_bad_calls)
