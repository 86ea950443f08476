"""A training script in which one rank fails, and ways to run it in processes that really exit.

Under a launcher it runs the one failure that is named. Without one, it starts the ranks of each
by forking, which spares them importing torch, and leaves their output and statuses in a folder.
"""

import atexit
import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist

import anyzero
import anyzero.engine.initialization
from anyzero.comm import exiting
from tests.support.parity import Recipe, run_steps
from tests.support.ports import free_port
from tests.support.ranks import LOOPBACK

FIRST_ERROR = "this is the first error"
FAILURES = ["at once", "in a gather", "in a gather, in lockstep", "in rank 0's backward"]
SURVIVALS = ["while a peer saves", "while a peer is in a notebook", "and it is caught"]
_PATIENCE_SECONDS = 90


def guilty_rank(failure):
    return 0 if "rank 0" in failure else 1


def run_without_launcher(folder, failures, ranks, env):
    """For each failure, every rank's exit status and output. One that hung has no status."""
    _run([__spec__.name, folder, str(ranks), *failures], env).check_returncode()
    statuses = json.loads((folder / "statuses").read_text())
    return {
        failure: [
            (status, (folder / f"{failure}.{rank}").read_text()) for rank, status in enumerate(each)
        ]
        for failure, each in statuses.items()
    }


def run_under_launcher(failure, ranks, env):
    launch = ["anyzero", "launch", f"--num_gpus={ranks}", f"--master_port={free_port()}"]
    return _run([*launch, "--no_local_rank", "--module", __spec__.name, failure], env)


def assert_all_exited_with_the_first_error(failure, outcomes, peers_name_it=True):
    assert [status for status, _ in outcomes] == [1] * len(outcomes), outcomes
    for rank, (_, output) in enumerate(outcomes):
        if rank == guilty_rank(failure):
            assert FIRST_ERROR in output and "CommunicationError" not in output, output
        elif peers_name_it:
            assert f"rank {guilty_rank(failure)} raised" in output and FIRST_ERROR in output, output


def _run(arguments, env):
    env = {
        name: value for name, value in (os.environ | LOOPBACK | env).items() if value is not None
    }
    return subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=Path(__file__).parents[2],
        env=env | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=2 * _PATIENCE_SECONDS,
    )


def _run_out_of_memory(*_):
    raise torch.OutOfMemoryError(FIRST_ERROR)


def _outlast_the_grace(bytes_at_a_time):
    with tempfile.TemporaryFile(buffering=0) as file:
        for _ in range(int(4 * (exiting.GRACE_SECONDS + 3))):
            file.write(bytes(bytes_at_a_time))
            time.sleep(0.25)
    print("finished", flush=True)


def _survive(failure, is_guilty):
    """Rank 0 has work of its own, and needs no other rank."""
    if "caught" in failure and is_guilty:
        try:
            _run_out_of_memory()
        except RuntimeError:  # as pytest does for a test that is expected to fail
            sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
    elif is_guilty:
        _run_out_of_memory()
    else:
        _outlast_the_grace(1 << 20 if "saves" in failure else 0)


def _train(failure):
    if "notebook" in failure and os.environ["RANK"] == "0":
        sys.ps1 = "In : "
    if "saves" in failure and os.environ["RANK"] == "1":
        atexit.register(_outlast_the_grace, 1 << 20)
    exiting.GRACE_SECONDS = float(os.environ.get("GRACE_SECONDS", exiting.GRACE_SECONDS))
    anyzero.init_distributed()
    accelerator, is_guilty = anyzero.get_accelerator(), dist.get_rank() == guilty_rank(failure)
    destroy = dist.destroy_process_group
    dist.destroy_process_group = lambda: (destroy(), print("destroyed", flush=True))
    if failure == "at once" and is_guilty:
        raise ValueError(FIRST_ERROR)
    if failure == "by sys.exit":
        sys.exit(3) if is_guilty else os.kill(os.getpid(), signal.SIGSTOP)
    anyzero.comm.barrier()
    if failure in SURVIVALS:
        _survive(failure, is_guilty)
        return
    if failure == "none":
        return
    pool = accelerator.create_storage_pool()
    accelerator.create_storage_pool = lambda: pool
    engine = Recipe(extra_config={"ranks_may_diverge": "lockstep" not in failure}).new_engine(3)
    run_steps(engine, range(2))
    if is_guilty and "gather" in failure:
        engine.module.blocks[1].register_forward_hook(
            lambda *_: setattr(pool, "allocate", _run_out_of_memory)
        )
    elif is_guilty:
        engine.module.blocks[3].up.weight.register_hook(_run_out_of_memory)
    run_steps(engine, [2])
    accelerator.synchronize()


def _fork_ranks(folder, ranks, failures):
    """In each child, the failure that it is to take part in. The parent exits."""
    children = {}
    gc.freeze()  # or each child would copy all that was imported, as it exits
    for failure in failures:
        port = free_port()
        for rank in range(ranks):
            if pid := os.fork():
                children[pid] = failure, rank
                continue
            output = os.open(folder / f"{failure}.{rank}", os.O_WRONLY | os.O_CREAT)
            os.dup2(output, 1), os.dup2(output, 2)
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            return failure
    statuses = {failure: [None] * ranks for failure in failures}
    deadline, running = time.monotonic() + _PATIENCE_SECONDS, set(children)
    while running and time.monotonic() < deadline:
        pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
        running.discard(pid)
        if pid and not os.WIFSTOPPED(status):
            failure, rank = children.pop(pid)
            statuses[failure][rank] = os.waitstatus_to_exitcode(status)
        time.sleep(0.05)
    for pid in children:
        os.kill(pid, signal.SIGKILL)
    (folder / "statuses").write_text(json.dumps(statuses))
    return sys.exit()


if __name__ == "__main__":
    first, *rest = sys.argv[1:]
    _train(_fork_ranks(Path(first), int(rest[0]), rest[1:]) if rest else first)
