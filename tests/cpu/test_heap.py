"""What a reduction through shared memory frees stays in the heap, for the next step."""

import ctypes
import platform

import pytest
import torch

from anyzero import get_accelerator
from tests.support.ranks import SHARED_MEMORY, run_ranks

BLOCK = 30 << 20


def resident_bytes_kept():
    accelerator, libc = get_accelerator(), ctypes.CDLL(None)
    accelerator.create_collectives().shared_memory().reduce_scatter(torch.zeros(1 << 20), [])
    accelerator.empty_cache()
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    before = accelerator.memory_allocated()
    for block in [ctypes.memset(libc.malloc(BLOCK), 1, BLOCK) for _ in range(4)]:
        libc.free(block)
    kept = accelerator.memory_allocated() - before
    accelerator.empty_cache()
    return kept, accelerator.memory_allocated() - before


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
@pytest.mark.parametrize(("threshold", "blocks"), [(None, 4), ("131072", 0)])
def test_freed_memory_is_kept_unless_the_user_has_tuned_the_heap(threshold, blocks):
    env = SHARED_MEMORY | {"MALLOC_TRIM_THRESHOLD_": threshold}
    ((kept, after_emptying),) = run_ranks(1, resident_bytes_kept, env=env)
    assert (round(kept / BLOCK), round(after_emptying / BLOCK)) == (blocks, 0)
