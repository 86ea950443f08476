"""A rank that dies, stalls or makes another call gives the others an error, not a hang."""

import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero.errors import CommunicationError
from tests.support.parity import Recipe, run_steps
from tests.support.ranks import SHARED_MEMORY, run_ranks
from tests.support.setups import SETUPS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")


def our_mappings():
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if "anyzero-" in line]


def named_shared_memory():
    """All but the marker that LLVM's OpenMP, which some builds of torch use, makes for itself."""
    return {file for file in Path("/dev/shm").iterdir() if not file.name.startswith("__KMP_")}


def train_until_rank_one_is_killed(stage):
    engine = Recipe().new_engine(stage)
    run_steps(engine, [0])
    if dist.get_rank() == 1:
        engine.module.blocks[3].register_forward_hook(
            lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        )
    with pytest.raises(CommunicationError) as caught:
        run_steps(engine, [1])
    return str(caught.value), our_mappings()


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("stage", [1, 3])
def test_the_others_raise_when_a_rank_is_killed(stage, setup):
    named_before = named_shared_memory()
    # The collectives would wait for half an hour, so returning at all shows that they noticed.
    first, _, third = run_ranks(
        3, train_until_rank_one_is_killed, stage, env=SETUPS[setup], may_die=[1], timeout=40
    )
    for message, mappings in (first, third):
        assert "rank 1 died" in message
        assert not mappings
    assert named_shared_memory() <= named_before


def make_different_calls():
    collectives = anyzero.get_accelerator().create_collectives()
    with pytest.raises(CommunicationError) as caught:
        collectives.all_reduce(torch.zeros(4 + dist.get_rank()))
    return str(caught.value)


def test_different_calls_are_named_on_both_ranks():
    for message in run_ranks(2, make_different_calls, env=SHARED_MEMORY):
        assert "all-reduce of 4 fp32" in message
        assert "all-reduce of 5 fp32" in message


def wait_for_a_stalled_rank(interrupt):
    anyzero.init_distributed(timeout=None if interrupt else timedelta(seconds=1))
    collectives = anyzero.get_accelerator().create_collectives()
    collectives.all_reduce(torch.zeros(1))
    assert our_mappings()
    message = None
    if dist.get_rank() == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2 if interrupt else 0)
        with pytest.raises(KeyboardInterrupt if interrupt else CommunicationError) as caught:
            collectives.all_reduce(torch.zeros(1))
        message = str(caught.value)
    dist.barrier()
    return message


def test_a_wait_times_out_naming_the_late_rank():
    message, _ = run_ranks(2, wait_for_a_stalled_rank, False, env=SHARED_MEMORY)
    assert "rank 1 did not join it within 1 s" in message


def test_ctrl_c_ends_a_wait():
    run_ranks(2, wait_for_a_stalled_rank, True, env=SHARED_MEMORY)
