"""Seeded mutations of a good input, and caps on what reading one may cost."""

import random
import resource
import time
from contextlib import contextmanager

import psutil
import pytest

SEEDS = [pytest.param(range(1), id="sample"), pytest.param(range(1, 21), marks=pytest.mark.sweep)]


def mutations(seed, good, pieces, count=200):
    """Copies of `good`, with a few stretches cut, repeated or replaced by one of `pieces`."""
    draw = random.Random(seed)
    for _ in range(count):
        data = good
        for _ in range(draw.randint(1, 3)):
            start = draw.randrange(len(data) + 1)
            stop = start + draw.choice([0, 1, 2, 8])
            piece = draw.choice(
                [b"", draw.randbytes(1), data[start:stop], *[draw.choice(pieces)] * 3]
            )
            data = data[:start] + piece * draw.choice([1] * 12 + [3, 2000]) + data[stop:]
        yield data


@contextmanager
def within_caps(seconds=2, mebibytes=200):
    """The time is the processor's, so a busy machine does not count. Use it in a child process."""
    limits, start = resource.getrlimit(resource.RLIMIT_AS), time.process_time()
    room = psutil.Process().memory_info().vms + (mebibytes << 20)
    resource.setrlimit(resource.RLIMIT_AS, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert time.process_time() - start < seconds
