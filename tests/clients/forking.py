"""Run a job's functions under `anyzero as-deepspeed`, on new ranks each time.

Importing a client takes longer than training a tiny model. So one process imports it, and the ranks
fork from there. They share no state with another run's, and they can be killed.
"""

import multiprocessing
import os
import subprocess
import sys
import traceback
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing.connection import Connection

from tests.support.environments import REPOSITORY
from tests.support.ranks import run_ranks

VARIABLES = {
    "DS_ACCELERATOR": "cpu",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TQDM_DISABLE": "1",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(REPOSITORY), os.getenv("PYTHONPATH")])),
}


@contextmanager
def forking(job, preload=()):
    """Gives a `run_ranks` that takes the name of a function in the module `job`."""
    ours, theirs = multiprocessing.Pipe()
    server = [sys.executable, "-m", __name__, str(theirs.fileno()), job, *preload]

    def run(ranks, function, *args, **options):
        ours.send((ranks, (job, function, *args), options))
        results, failure = ours.recv()
        assert not failure, failure
        return results

    command = [sys.executable, "-m", "anyzero", "as-deepspeed", *server]
    env = os.environ | VARIABLES
    # The server ends when our end of the pipe closes.
    with subprocess.Popen(command, env=env, pass_fds=[theirs.fileno()]), ours:
        theirs.close()
        yield run


def _call(job, function, *args):
    return getattr(import_module(job), function)(*args)


def _serve(pipe):
    with suppress(EOFError):
        while True:
            ranks, call, options = pipe.recv()
            try:
                answer = run_ranks(ranks, _call, *call, **options), None
            except AssertionError:
                answer = None, traceback.format_exc()
            pipe.send(answer)


if __name__ == "__main__":
    descriptor, *modules = sys.argv[1:]
    multiprocessing.set_forkserver_preload([*modules, "anyzero.engine.initialization", "pytest"])
    _serve(Connection(int(descriptor)))
