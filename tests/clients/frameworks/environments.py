"""An environment for each framework, since each needs its own version of transformers.

`python -m tests.clients.frameworks.environments NAME` makes `.venv-NAME` from `NAME.txt`.
"""

import os
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distributions, version
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.environments import REPOSITORY, link_packages, requirements_of
from tests.support.jobs import wait_for_job
from tests.support.ports import free_port
from tests.support.ranks import LOOPBACK

# No job here has images, sound or a web page. The first two load only beside their own torch.
LEFT_OUT = {"torchvision", "torchaudio", "gradio"}


def make(name):
    folder = REPOSITORY / f".venv-{name}"
    venv.create(folder, symlinks=True, clear=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    # Outside the environment as pip sees it, so that it covers a package and never removes one.
    (linked := folder / "linked").mkdir()
    link_packages({"pip", "anyzero", "anyzero-cpu", *requirements_of("anyzero")}, linked)
    (packages / "linked.pth").write_text(f"import site; site.addsitedir({str(linked)!r})\n")
    for command, module in {"anyzero": "anyzero", "torchrun": "torch.distributed.run"}.items():
        script = folder / "bin" / command
        script.write_text(f'#!/bin/sh\nexec "{folder}/bin/python" -m {module} "$@"\n')
        script.chmod(0o755)

    install = [folder / "bin" / "python", "-m", "pip", "install", "--quiet"]
    listed = Path(__file__).with_name(f"{name}.txt")
    subprocess.run([*install, "--no-deps", "--requirement", listed], check=True)
    needs = [Requirement(r) for d in distributions(path=[str(packages)]) for r in d.requires or []]
    needs = [r for r in needs if not r.marker or r.marker.evaluate({"extra": ""})]
    if any(need.name == "torchaudio" for need in needs):
        (packages / "torchaudio.py").touch()  # LLaMA-Factory imports it whatever the job
    needs = [str(need) for need in needs if need.name not in LEFT_OUT]
    subprocess.run([*install, f"torch=={version('torch')}", *needs], check=True)
    (folder / ".ready").touch()


def require(name):
    if not (REPOSITORY / f".venv-{name}" / ".ready").exists():
        pytest.skip(f"there is no .venv-{name}; `make test-frameworks` makes it")


def run(name, command, folder, **variables):
    """The output of a command in that environment, with no network. `{port}` is a free port."""
    port = str(free_port())
    environment = {
        **{key: value for key, value in os.environ.items() if key != "PYTHONPATH"},
        **LOOPBACK,
        "DS_ACCELERATOR": "cpu",
        "HF_HOME": str(folder / "cache"),
        "HF_HUB_OFFLINE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "MODELSCOPE_CACHE": str(folder / "cache"),
        "OMP_NUM_THREADS": "1",
        "PATH": os.pathsep.join([str(REPOSITORY / f".venv-{name}" / "bin"), os.environ["PATH"]]),
        **variables,
    }
    words = [str(word).replace("{port}", port) for word in command]
    with (log := folder / "output").open("w") as output:
        process = subprocess.Popen(
            words, cwd=folder, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    wait_for_job(process)
    assert process.returncode == 0, log.read_text()[-8000:]
    return log.read_text()


def flags(**options):
    """A value of `None` gives a flag by itself."""
    pairs = ((f"--{key}", value) for key, value in options.items())
    return [str(word) for pair in pairs for word in pair if word is not None]


if __name__ == "__main__":
    make(sys.argv[1])
