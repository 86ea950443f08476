"""Engines with a `checkpoint.auto_dir`, and ways to stop them and to damage what they leave."""

import io
import os
import signal
import threading
from contextlib import contextmanager, redirect_stderr, suppress
from functools import partial

import pytest
import torch.distributed as dist

from tests.checkpoint.support import MANIFEST, new_engine, on_rank_zero, train
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

STOPPED = 75


def auto_engine(folder, stage=3, checkpoint=(), **options):
    return new_engine(stage, checkpoint={"auto_dir": str(folder), **dict(checkpoint)}, **options)


def train_until(engine, step):
    return train(engine, step - engine.global_steps)


def stop(engine, number=signal.SIGTERM, rank=-1):
    """Signal one rank, and train until the job stops. Returns the step at which it does."""
    if dist.get_rank() == rank % dist.get_world_size():
        os.kill(os.getpid(), number)
    with pytest.raises(SystemExit) as ending:
        train(engine, 10)
    assert ending.value.code == STOPPED
    return engine.global_steps


def crash(engine):
    """End it as an error in the script does, so that its last steps are not saved."""
    engine.wait_for_checkpoint()
    wait_for_snapshot()
    with suppress(ZeroDivisionError):
        try:
            raise ZeroDivisionError
        finally:
            engine.destroy()
    dist.barrier()


def wait_for_snapshot():
    for thread in threading.enumerate():
        if thread.name == "anyzero snapshot":
            thread.join()


def each_in_a_folder(subtests, tmp_path, setup, ranks, scenarios):
    if not isinstance(scenarios, dict):
        scenarios = {scenario.__name__: scenario for scenario in scenarios}
    placed = {n: partial(s, tmp_path / str(i)) for i, (n, s) in enumerate(scenarios.items())}
    run_scenarios(subtests, partial(run_on, setup, ranks), placed)


def tags_in(folder):
    return on_rank_zero(lambda: sorted(path.parent.name for path in folder.glob(f"*/{MANIFEST}")))


def contents_of(folder):
    paths = [folder, *folder.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


def flip_last_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@contextmanager
def says_on_rank_zero(*texts):
    with redirect_stderr(io.StringIO()) as said:
        yield
    assert dist.get_rank() or all(text in said.getvalue() for text in texts), said.getvalue()
