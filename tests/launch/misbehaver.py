"""A worker whose last rank misbehaves in each attempt, as the arguments say in turn."""

import atexit
import ctypes
import os
import signal
import sys
import time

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
        time.sleep(LONG)


config = {
    "train_micro_batch_size_per_gpu": 1,
    "optimizer": {"type": "SGD", "params": {"lr": 0.01}},
    "zero_optimization": {"stage": 3},
}
engine, *_ = anyzero.initialize(model=torch.nn.Linear(8, 8), config=config)
is_culprit = engine.global_rank == engine.world_size - 1
acts = sys.argv[2 + attempt].split(",")
if is_slow := "is_slow" in acts:
    acts.remove("is_slow")
for step in range(52 if is_slow else 3):
    if is_culprit and is_slow:
        time.sleep(0.08)
    engine.backward(engine(torch.ones(1, 8)).sum())
    engine.step()
    if step == 1 and is_culprit:
        for act in acts:
            globals()[act]()
dist.barrier()
