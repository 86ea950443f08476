"""Scripts with no checkpoint code, in real processes that get real signals and really exit."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from anyzero._launcher_link import ECHO_SECONDS
from anyzero.checkpoint.auto import finish_line
from anyzero.checkpoint.format.manifest import checksum
from anyzero.checkpoint.format.reader import Reader
from tests.checkpoint.models import decay, new_model
from tests.checkpoint.support import adamw, train
from tests.launch.support import ending, launch, launching, wait_until
from tests.recovery import resumable_script
from tests.recovery.resumable_script import BATCH, EPOCHS, SAMPLES, dataset, pause, script
from tests.recovery.runs import STOPPED, auto_engine, wait_for_snapshot
from tests.support.ports import free_port
from tests.support.ranks import LOOPBACK, _context

EACH_STEP = {"snapshots": True, "snapshot_interval_steps": 1}


def _worker(rank, ranks, port, script, arguments):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(LOOPBACK, DS_ACCELERATOR="cpu", MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    script(*arguments)


@contextmanager
def job(ranks, script, *arguments):
    port = free_port()
    workers = [
        _context.Process(target=_worker, args=(rank, ranks, port, script, arguments))
        for rank in range(ranks)
    ]
    for worker in workers:
        worker.start()
    try:
        yield workers
    finally:
        for worker in workers:
            worker.kill()
            worker.join()


def statuses(workers):
    wait_until(lambda: not any(worker.is_alive() for worker in workers))
    return [worker.exitcode for worker in workers]


def run(ranks, script, *arguments):
    with job(ranks, script, *arguments) as workers:
        return statuses(workers)


def wait_for_pause(folder, ranks):
    wait_until(lambda: len(list(folder.glob("paused*"))) == ranks)


def saved_step(folder):
    reader = Reader.open(folder / "run")
    assert not list(reader.problems())
    return reader.manifest.counters.global_steps


def snapshot_folders(folder):
    return list(Path("/dev/shm").glob(f"anyzero-snapshots-{checksum(bytes(folder / 'run'))}-*"))


def batches_used(folder):
    rows = sorted([*map(int, line.split())] for line in (folder / "used").read_text().splitlines())
    return torch.tensor(rows)[:, 1:].split(BATCH)


def test_a_script_is_stopped_on_three_ranks_and_ends_on_two_as_if_unbroken(tmp_path):
    with job(3, script, tmp_path, 4) as workers:
        wait_for_pause(tmp_path, 3)
        os.kill(workers[1].pid, signal.SIGTERM)
        (tmp_path / "go").touch()
        assert statuses(workers) == [STOPPED] * 3
    assert saved_step(tmp_path) == 5
    for _ in range(2):  # the second time, it has already finished
        assert run(2, script, tmp_path) == [0, 0]
    assert_ended_as_if_unbroken(tmp_path)


@pytest.mark.sweep
def test_the_same_under_the_launcher(tmp_path):
    program = "--master_port", free_port(), "--no_local_rank", resumable_script.__file__, tmp_path
    with launching(tmp_path, "--num_gpus", 3, *program, 4) as launcher:
        wait_for_pause(tmp_path, 3)
        launcher.terminate()
        psutil.Process(int((tmp_path / "paused1").read_text())).terminate()
        (tmp_path / "go").touch()
        status, output = ending(launcher)
    assert (status, saved_step(tmp_path)) == (STOPPED, 5), output
    status, output = launch(tmp_path, "--num_gpus", 2, *program)
    assert status == 0 and "Resuming at step 5" in output, output
    assert_ended_as_if_unbroken(tmp_path)


def assert_ended_as_if_unbroken(tmp_path):
    assert saved_step(tmp_path) == EPOCHS * SAMPLES // BATCH
    (unbroken := tmp_path / "unbroken").mkdir()
    assert run(1, script, unbroken) == [0]
    torch.testing.assert_close(batches_used(tmp_path), batches_used(unbroken))

    model = new_model()
    scheduler = decay(optimizer := adamw(model))
    for tokens in batches_used(unbroken):
        model(tokens).backward()
        optimizer.step(), optimizer.zero_grad(), scheduler.step()
    for folder in (tmp_path, unbroken):
        weights = torch.load(folder / "weights.pt", weights_only=True)
        torch.testing.assert_close(weights, dict(model.named_parameters()), rtol=0, atol=2e-6)


def _load_with_workers(folder):
    engine = auto_engine(folder / "run", gradient_accumulation_steps=6)
    loader = DataLoader(dataset(), num_workers=1, prefetch_factor=1, multiprocessing_context="fork")
    for tokens in loader:
        if engine.micro_steps == 1:
            pause(folder)
        engine.backward(engine(tokens))
        engine.step()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who sent a signal")
def test_a_data_loaders_workers_outlive_a_signal_to_every_process(tmp_path):
    with job(1, _load_with_workers, tmp_path) as workers:
        wait_for_pause(tmp_path, 1)
        rank = psutil.Process(workers[0].pid)
        (child,) = rank.children()
        for process in (child, rank):
            process.send_signal(signal.SIGUSR1)
            process.send_signal(signal.SIGTERM)
        (tmp_path / "go").touch()
        assert statuses(workers) == [STOPPED]
    assert saved_step(tmp_path) == 1 and not child.is_running()


def _hang_in_a_collective(folder):
    engine = auto_engine(folder / "run", checkpoint={"save_interval_steps": 2, **EACH_STEP})
    train(engine, 3).wait_for_checkpoint()
    wait_for_snapshot()
    if engine.global_rank:
        pause(folder)
    (folder / "paused0").touch()
    dist.all_reduce(torch.zeros(1))


def test_a_second_sigterm_exits_at_once_even_from_a_collective(tmp_path):
    with job(2, _hang_in_a_collective, tmp_path) as workers:
        wait_for_pause(tmp_path, 2)
        assert snapshot_folders(tmp_path)
        for _ in range(100):  # on a busy machine, the first two may be taken for one
            if workers[0].is_alive():
                os.kill(workers[0].pid, signal.SIGTERM)
                workers[0].join(1.5 * ECHO_SECONDS)
        assert workers[0].exitcode == 128 + signal.SIGTERM
    assert saved_step(tmp_path) == 2 and not snapshot_folders(tmp_path)


def _end(folder, steps, way):
    engine = auto_engine(folder / "run", checkpoint=EACH_STEP)
    (folder / "resumed").write_text(str(engine.global_steps))
    train(engine, steps)
    wait_for_snapshot()
    dist.barrier()
    if way == "bug":
        raise ZeroDivisionError
    if way == "kill":
        if engine.global_rank:
            os.kill(os.getpid(), signal.SIGKILL)
        train(engine, 1)
    if way == "evaluation on rank 0" and engine.global_rank == 0:
        with torch.no_grad():
            engine(dataset())


def test_snapshots_outlive_a_killed_worker_and_no_other_ending(tmp_path):
    assert run(2, _end, tmp_path, 1, "bug") == [1, 1]
    assert not snapshot_folders(tmp_path)
    assert run(2, _end, tmp_path, 2, "kill") == [1, -signal.SIGKILL]
    assert run(2, _end, tmp_path, 1, "evaluation on rank 0") == [0, 0]
    assert (tmp_path / "resumed").read_text() == "2"
    assert saved_step(tmp_path) == 3 and not snapshot_folders(tmp_path)


def _leave_early(folder):
    finish_line.STUCK_SECONDS = 1
    engine = train(auto_engine(folder / "run", ranks_may_diverge=False), 1)
    if engine.global_rank:
        sys.exit(0)
    train(engine, 1)


def test_a_rank_that_leaves_early_does_not_wait_for_those_that_wait_for_it(tmp_path):
    """`statuses` gives up long before a rank's patience at the end does."""
    assert run(2, _leave_early, tmp_path) == [1, 0]
    assert not list(tmp_path.glob("run/auto_step*"))


_OFFLOADED = """
import sys
from pathlib import Path

from tests.checkpoint.support import train
from tests.offload.support import tiers
from tests.recovery.runs import auto_engine

def main(folder):
    train(auto_engine(folder / "run", zero_optimization=tiers("nvme", "nvme", folder)), 2)

main(Path(sys.argv[1]))
"""


def test_the_last_steps_are_saved_while_python_shuts_down(tmp_path):
    """By then it has stopped its thread pools, and the script has let go of the engine."""
    command, env = [sys.executable, "-c", _OFFLOADED, tmp_path], {"DS_ACCELERATOR": "sim"}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | env, check=True)
    assert saved_step(tmp_path) == 2
