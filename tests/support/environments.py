"""New virtual environments that have torch and nothing of anyzero's."""

import os
import subprocess
import sysconfig
import venv
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

from tests.support.ranks import LOOPBACK

REPOSITORY = Path(__file__).parents[2]


@dataclass(frozen=True)
class Environment:
    folder: Path

    def run(self, program, *arguments, env=None, cwd=None, check=True):
        """Run one of the environment's programs, by default outside the checkout."""
        inherited = {
            k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "DS_ACCELERATOR")
        }
        done = subprocess.run(
            [self.folder / "bin" / program, *arguments],
            env=inherited | LOOPBACK | (env or {}),
            cwd=cwd or self.folder,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def pip_install(self, *arguments, **options):
        return self.run("pip", "install", *arguments, **options)


def new_environment(folder):
    """torch is large, so it is linked in from the tests' own environment. pip does the rest."""
    venv.create(folder, with_pip=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    torch = distribution("torch")
    for top in {file.parts[0] for file in torch.files} - {".."}:
        (packages / top).symlink_to(torch.locate_file(top))
    return Environment(Path(folder))


def launch_arguments(ranks):
    """What follows `python` to start local ranks on a free loopback port."""
    rendezvous = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    return ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks), *rendezvous.split()]
