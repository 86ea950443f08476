"""Each client's job runs all its cases in one launch, and many tests read what it left."""

import json
import os
import subprocess
import sysconfig
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import dropwhile
from pathlib import Path

import pytest

from tests.clients.support import is_recorded
from tests.support.environments import REPOSITORY
from tests.support.jobs import wait_for_job
from tests.support.ports import free_port
from tests.support.ranks import LOOPBACK

SCRIPTS = Path(sysconfig.get_path("scripts"))


@dataclass(frozen=True)
class Run:
    folder: Path
    status: int
    output: str

    def result(self, case, rank=0):
        file = self.folder / case / f"rank{rank}.json"
        assert file.exists(), self.output[-8000:]
        return json.loads(file.read_text())


@pytest.fixture(scope="session", params=["absent", "installed"])
def deepspeed_path(request, tmp_path_factory):
    """The folders that make DeepSpeed itself importable, or none."""
    assert find_spec("deepspeed") is None
    if request.param == "absent":
        return []
    found = [*REPOSITORY.glob(".venv-deepspeed/lib/*/site-packages/deepspeed*")]
    if not found:
        pytest.skip("DeepSpeed is not installed in .venv-deepspeed")
    site = tmp_path_factory.mktemp("deepspeed")
    for entry in found:
        (site / entry.name).symlink_to(entry)
    return [site]


@pytest.fixture(scope="module")
def run_job(deepspeed_path, tmp_path_factory):
    """Run a command under `anyzero as-deepspeed`, in a new folder. `{port}` is a free port.

    The `cases` are its last arguments. After one has failed, a fresh launch runs the rest.
    """

    def run(*command, cases, **options):
        folder, waiting, status = tmp_path_factory.mktemp("job"), list(cases), 0
        while waiting:
            status |= launch(folder, [*command, *waiting], **options)
            unfinished = dropwhile(lambda case: is_recorded(folder / case), waiting)
            waiting = list(unfinished)[1:]
        return Run(folder, status, (folder / "output").read_text())

    def launch(folder, command, as_deepspeed=True, **variables):
        port = free_port()
        environment = {
            **os.environ,
            **LOOPBACK,
            "DS_ACCELERATOR": "cpu",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "PATH": os.pathsep.join([str(SCRIPTS), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join(map(str, [REPOSITORY, *deepspeed_path])),
            **variables,
        }
        prefix = ["anyzero", "as-deepspeed"] if as_deepspeed else []
        with (folder / "output").open("a") as output:
            process = subprocess.Popen(
                [*prefix, *(str(word).replace("{port}", str(port)) for word in command)],
                cwd=folder,
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        wait_for_job(process)
        return process.returncode

    return run
