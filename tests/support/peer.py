"""Run a job under DeepSpeed itself, which has an environment of its own."""

import os
import subprocess

import pytest

from tests.support.environments import REPOSITORY
from tests.support.ports import free_port
from tests.support.ranks import LOOPBACK


def run_deepspeed(module, ranks, folder):
    """Run a module on that many ranks. Its one argument is the folder for its results."""
    python = (REPOSITORY / ".venv-deepspeed").resolve() / "bin/python"
    if not python.exists():
        pytest.skip("there is no environment with DeepSpeed")
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launch = [python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address]
    path = os.pathsep.join([str(python.parent), os.environ["PATH"]])
    subprocess.run(
        [*launch, "-m", module, folder],
        cwd=REPOSITORY,
        env=os.environ | LOOPBACK | {"DS_ACCELERATOR": "cpu", "PATH": path},
        check=True,
        timeout=1200,
    )
