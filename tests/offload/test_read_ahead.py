"""Whatever the order of reads and writes, what was read ahead is never wrong."""

import random

import pytest
import torch

from anyzero.hal.accelerator import get_host_accelerator
from anyzero.zero.offload.arrays import SwapFile
from anyzero.zero.offload.read_ahead import ReadAhead, read_ahead_bytes
from anyzero.zero.offload.staging import PerThread, fresh_pages
from tests.support.ranks import run_alone

LENGTHS = [1, 1024, 3000, 5 * 1024, 40_001]
DTYPES = [torch.float32, torch.int16, torch.uint8]


def read_and_write_at_random(folder, share_of_aligned):
    swap = SwapFile(folder, PerThread(get_host_accelerator(), pinned=False))
    arrays = [swap.allocate(length, dtype) for length in LENGTHS for dtype in DTYPES]
    expected = {array: torch.zeros(len(array), dtype=array.dtype) for array in arrays}
    ring, dice = ReadAhead(fresh_pages(read_ahead_bytes(swap.nbytes))), random.Random(0)
    for turn in range(600):
        if dice.random() < 0.3:  # mostly one that is being read ahead
            array = arrays[(turn + dice.randrange(3)) % len(arrays)]
            start = dice.randrange(len(array))
            array[start:] = expected[array][start:].fill_(turn % 100)
        array = dice.choice(arrays) if dice.random() < 0.05 else arrays[turn % len(arrays)]
        offset = 0 if dice.random() < share_of_aligned else 64
        memory = fresh_pages(array.nbytes + offset + 8).fill_(255)
        ring.read_into(values := memory[offset:-8].view(array.dtype), array)
        assert torch.equal(values, expected[array]), turn
        assert (memory[-8:] == 255).all()


@pytest.mark.parametrize("share_of_aligned", [0, 0.5, 1])
def test_each_read_has_the_last_write(tmp_path, share_of_aligned):
    run_alone(read_and_write_at_random, tmp_path, share_of_aligned)
