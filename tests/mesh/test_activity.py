"""Watching the program from another thread does it no harm."""

import gc
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from anyzero.mesh.activity import Activity
from tests.support.ranks import run_ranks


class Garbage:
    """Collecting it lets another thread run, as collecting a tensor does."""

    def __init__(self):
        self.itself = self

    def __del__(self):
        time.sleep(0.0002)


def small_frame(depth):
    return random.choice([small_frame, large_frame])(depth - 1) if depth else time.sleep(0)


def large_frame(depth):
    first = second = third = fourth = (depth, [depth])
    return small_frame(depth), first, second, third, fourth


def call_and_return_while_watched():
    activity, has_ended = Activity(dist.group.WORLD), threading.Event()

    def watch():
        looks = []
        while not has_ended.is_set():
            Garbage()
            looks.append(activity.look())
        return set(looks)

    gc.set_threshold(20)
    random.seed(0)
    with ThreadPoolExecutor() as pool:
        watching = pool.submit(watch)
        for _ in range(300):
            small_frame(random.randrange(30))
        has_ended.set()
        return watching.result(), gc.isenabled()


def test_a_program_that_returns_from_calls_while_it_is_watched_does_not_crash():
    assert run_ranks(1, call_and_return_while_watched) == [({(False, False)}, True)]
