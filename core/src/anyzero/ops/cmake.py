"""Compile an installed backend's kernels from the sources that its wheel carries."""

import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from anyzero.errors import BuildError


@dataclass(frozen=True)
class CMakeBuild:
    source_dir: Path
    """A CMake project that installs its extension modules at the top of the prefix."""

    package_dir: Path
    """Where Python imports them from."""

    def build(self) -> list[Path]:
        """Compile, and return the files put in place. New processes pick them up."""
        cmake = shutil.which("cmake")
        if cmake is None:
            raise BuildError("Building kernels needs CMake on the PATH: pip install cmake.")
        # Each build has its own folder and ends in renames, so builds need no lock.
        with tempfile.TemporaryDirectory() as tree:
            prefix = Path(tree, "installed")
            options = ["-DCMAKE_BUILD_TYPE=Release", f"-DPython_EXECUTABLE={sys.executable}"]
            _run(cmake, "-S", self.source_dir, "-B", tree, *options)
            _run(cmake, "--build", tree, "--parallel")
            _run(cmake, "--install", tree, "--prefix", prefix)
            return [self._publish(built) for built in sorted(prefix.iterdir())]

    def _publish(self, built: Path) -> Path:
        with tempfile.TemporaryDirectory(dir=self.package_dir) as staging:
            return Path(shutil.copy(built, staging)).replace(self.package_dir / built.name)


def _run(*command: str | Path) -> None:
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if done.returncode:
        raise BuildError(f"The kernels did not build. CMake said:\n{done.stdout}")
