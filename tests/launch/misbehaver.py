"""A worker whose last rank misbehaves in each attempt, as the arguments say in turn."""

import atexit
import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import anyzero

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
LONG = float(os.environ.get("PYTHON_LONG_SECONDS", 0))


def sleeps():
    while not time.sleep(0.1):
        pass


def holds_the_gil():
    ctypes.PyDLL(None).system(b"sleep 600")


def stops():
    os.kill(os.getpid(), signal.SIGSTOP)


def raises():
    atexit.register(time.sleep, 2)  # so the rank that it breaks may well exit first
    raise ValueError(f"the bug of attempt {attempt}")


def evaluates():
    deadline = time.monotonic() + LONG
    while time.monotonic() < deadline:
        with torch.no_grad():
            engine(torch.ones(1, 8))
        time.sleep(0.3)


def is_excused():
    with anyzero.comm.without_hang_timeout():
        ctypes.PyDLL(None).system(f"sleep {LONG}".encode())


def has_a_slow_disk():
    def fsync_once(descriptor, fsync=os.fsync):
        os.fsync = fsync
        time.sleep(LONG)
        Path("synced slowly").touch()

    os.fsync = fsync_once


def step():
    engine.backward(engine(torch.ones(1, 8)).sum())
    engine.step()


def train_slowly_until_named():
    """The culprit sleeps for longer than a step takes, however busy the machine is."""
    seconds, is_named = 0, torch.zeros(1)
    for _ in range(500):
        if is_culprit:
            time.sleep(0.05 + seconds)
        began = time.monotonic()
        step()
        seconds = time.monotonic() - began
        is_named += "is slow" in Path("output").read_text()
        dist.all_reduce(is_named)
        if is_named:
            return


config = {
    "train_micro_batch_size_per_gpu": 1,
    "optimizer": {"type": "SGD", "params": {"lr": 0.01}},
    "zero_optimization": {"stage": 3},
}
engine, *_ = anyzero.initialize(model=torch.nn.Linear(8, 8), config=config)
is_culprit = engine.global_rank == engine.world_size - 1
acts = sys.argv[2 + attempt].split(",")
for_all = {"saves": lambda: engine.save_checkpoint("saved"), "is_slow": train_slowly_until_named}
step()
step()
for act in acts:
    if act in for_all:
        for_all[act]()
    elif is_culprit:
        globals()[act]()
step()
dist.barrier()
