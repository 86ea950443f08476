"""New virtual environments that have torch and nothing of anyzero's."""

import os
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

from tests.support.ranks import LOOPBACK

REPOSITORY = Path(__file__).parents[2]


@dataclass(frozen=True)
class Environment:
    folder: Path
    variables: dict

    def run(self, program, *arguments, env=None, cwd=None, check=True):
        """Run one of the environment's programs, by default outside the checkout."""
        inherited = {
            k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "DS_ACCELERATOR")
        }
        done = subprocess.run(
            [self.folder / "bin" / program, *arguments],
            env=inherited | self.variables | (env or {}),
            cwd=cwd or self.folder,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def pip_install(self, *arguments, **options):
        return self.run("python", "-m", "pip", "install", *arguments, **options)


def new_environment(folder, object_cache, is_bare=False):
    """What takes long to install is linked in from the tests' own environment. pip does the rest.

    That is pip and torch and, unless it `is_bare`, the requirements that the core declares.
    A C++ file is compiled once for all the environments that have the same `object_cache`.
    """
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    link_packages({"pip", "torch", *requirements_of("torch" if is_bare else "anyzero")}, packages)
    launcher = [sys.executable, "-IS", Path(__file__).with_name("compile_once.py"), object_cache]
    variables = {"CMAKE_CXX_COMPILER_LAUNCHER": ";".join(map(str, launcher)), "PIP_COMPILE": "0"}
    return Environment(Path(folder), LOOPBACK | variables)


def link_packages(names, folder):
    """Link those distributions of the tests' own environment into the folder."""
    for installed in map(distribution, names):
        for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():  # distributions may share a namespace package
                (folder / top).symlink_to(installed.locate_file(top))


def requirements_of(name):
    """The names of the distributions that it needs, directly or not, without its extras."""
    for requirement in map(Requirement, distribution(name).requires or []):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            yield requirement.name
            yield from requirements_of(requirement.name)


def launch_arguments(ranks):
    """What follows `python` to start local ranks on a free loopback port."""
    rendezvous = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    return ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks), *rendezvous.split()]
