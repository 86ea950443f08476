"""Run the launcher as a user would, and look at the workers that it starts."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from tests.support.parity import Recipe, assert_matches_reference
from tests.support.ports import free_port as free_port

PROBE, TRAINER = (str(Path(__file__).with_name(name)) for name in ("probe.py", "trainer.py"))
AWKWARD = ["two words", "it's", '"quoted"', "$HOME $$ ${local_rank} `id`", "", "a;b|c\\", "é\n*"]
BOTH_WAIT = {"PYTHON_PROBE": json.dumps({0: "wait", 1: "wait"})}
RECIPE = Recipe(steps=4)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)


@contextmanager
def launching(folder, *arguments, env=None, prefix=()):
    """The launcher's process, in a process group of its own as under a shell."""
    unset = ("OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME", "DS_ENV_FILE")
    base = {name: value for name, value in os.environ.items() if name not in unset}
    root = str(Path(PROBE).parents[2])
    base |= {
        "DS_ACCELERATOR": "cpu",
        "HOME": str(folder),
        "PYTHONPATH": os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")])),
    }
    command = [*prefix, sys.executable, "-m", "anyzero", "launch", "-H", "", *map(str, arguments)]
    with subprocess.Popen(
        command,
        cwd=folder,
        env=base | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def ending(process):
    output = process.communicate(timeout=400)[0]
    return process.returncode, output


def launch(folder, *arguments, **settings):
    with launching(folder, *arguments, **settings) as process:
        return ending(process)


def reports(folder, ranks):
    """What each rank of probe.py saw, once all have started."""
    paths = [folder / f"rank{rank}.json" for rank in range(ranks)]
    wait_until(lambda: all(path.exists() for path in paths))
    return [json.loads(path.read_text()) for path in paths]


def survivors(folder):
    """The commands of all processes, on any host, that still run in that folder."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cwd() == str(folder):
                found.append(process.cmdline())
    return found


def assert_trained_like_the_reference(folder, ranks, first_step):
    results = [torch.load(folder / f"result{rank}.pt", weights_only=True) for rank in range(ranks)]
    assert [result["first_step"] for result in results] == [first_step] * ranks
    assert_matches_reference(RECIPE, [[(result["weights"], result["norms"])] for result in results])
