"""Run a function on real ranks: fresh processes that meet over loopback."""

import faulthandler
import gc
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from functools import cache
from multiprocessing import forkserver
from pathlib import Path

import torch
import torch.distributed as dist

SHARED_MEMORY = {"ANYZERO_CPU_COLLECTIVES": "auto"}
GLOO = {"ANYZERO_CPU_COLLECTIVES": "gloo"}
TRANSPORTS = {"shm": SHARED_MEMORY, "gloo": GLOO}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

# Ranks fork from a server that has imported torch, which makes starting one nearly free.
_context = multiprocessing.get_context("forkserver")
_PRELOADED = ["torch", "torch._dynamo", "pytest", "anyzero.engine.initialization"]
_context.set_forkserver_preload(_PRELOADED)


def fork_after_importing(monkeypatch, *modules):
    """Have ranks fork from another server, which has imported those modules too."""
    monkeypatch.setattr(
        forkserver, "connect_to_new_process", _server_with(modules).connect_to_new_process
    )


@cache
def _server_with(modules):
    server = forkserver.ForkServer()
    server.set_forkserver_preload([*_PRELOADED, *modules])
    return server


def run_ranks(ranks, function, *args, env=None, timeout=120, may_die=(), process_group=True):
    """Each rank's return value. A rank that raises fails the test, with its traceback.

    `function` must be defined at the top of a module. In `env`, None unsets a variable. Ranks get
    RANK, LOCAL_RANK and WORLD_SIZE and a gloo group, or neither if `process_group` is false.
    """
    with tempfile.TemporaryDirectory() as folder:
        job = pickle.dumps((function, args))
        settings = (ranks, job, {"DS_ACCELERATOR": "cpu", **LOOPBACK, **(env or {})}, process_group)
        processes = [
            _context.Process(target=_rank, args=(rank, Path(folder), *settings))
            for rank in range(ranks)
        ]
        deadline = time.monotonic() + timeout
        for process in processes:
            process.start()
        try:
            _wait_for(processes, deadline, may_die)
            return _results(Path(folder), [process.exitcode for process in processes], may_die)
        finally:
            for process in processes:
                process.kill()
                process.join()


def run_alone(function, *args, env=None):
    """The return value of `function` in one new process, as under plain `python`."""
    return run_ranks(1, function, *args, env=env, process_group=False)[0]


def wait_for_gloo():
    """Its threads keep a call's tensors after `wait` has returned, until they next get a core."""

    def is_busy(thread):
        with suppress(OSError):  # it may have ended
            return "gloo_runloop) R" in (thread / "stat").read_text()

    while any(map(is_busy, Path("/proc/self/task").glob("*"))):
        time.sleep(0.001)


def _wait_for(processes, deadline, may_die):
    """Once a rank has crashed the test has failed, so the others get only a moment to report."""
    while running := [process.sentinel for process in processes if process.is_alive()]:
        if any(p.exitcode for rank, p in enumerate(processes) if rank not in may_die):
            deadline = min(deadline, time.monotonic() + 2)
        if not multiprocessing.connection.wait(running, max(0, deadline - time.monotonic())):
            return


def _results(folder, exit_codes, may_die):
    results, failures = [], []
    for rank, code in enumerate(exit_codes):
        file = folder / f"result{rank}"
        result, failure = pickle.loads(file.read_bytes()) if file.exists() else (None, None)
        if failure or (code != 0 and rank not in may_die):
            ending = "hung" if code is None else f"exited with {code}"
            failures.append(f"rank {rank}: {failure or ending}")
        results.append(result)
    assert not failures, "\n".join(failures)
    return results


def _rank(rank, folder, ranks, job, env, process_group):
    if process_group:
        env |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
    for name, value in env.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    faulthandler.enable()
    torch.set_num_threads(1)
    gc.freeze()  # or a collection would visit, and so copy, all that the fork server imported
    if hasattr(os, "SCHED_BATCH"):  # gloo's thread spins if it preempts the holder of its lock
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        function, args = pickle.loads(job)
        if process_group:
            store = (folder / "store").as_uri()
            dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
        outcome = pickle.dumps((function(*args), None))
    except BaseException:
        outcome = pickle.dumps((None, traceback.format_exc()))
    (folder / f"result{rank}").write_bytes(outcome)
