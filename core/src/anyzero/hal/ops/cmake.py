"""Compile an installed backend's kernels from the sources that its wheel carries."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

from anyzero.errors import BuildError
from anyzero.hal.host import find_tool

_COUNTED_STEP = re.compile(r"\[ *\d+(%|/\d+)\]")  # as make and ninja write them


@dataclass(frozen=True)
class CMakeBuild:
    """The CMake project of a backend's kernels, and the folder that they are installed in."""

    source_dir: Path
    """A CMake project that installs its extension modules at the top of the prefix."""

    package_dir: Path
    """Where Python imports them from."""

    @classmethod
    def of_backend(cls, name: str) -> "CMakeBuild":
        """For the distribution `anyzero-NAME`, whose package `anyzero_NAME` holds `sources`."""
        # Not __file__, which in an editable install is apart from what CMake installed.
        package = Path(str(distribution(f"anyzero-{name}").locate_file(f"anyzero_{name}")))
        return cls(source_dir=package / "sources", package_dir=package)

    def build(self, progress: Callable[[str], object] = lambda step: None) -> list[Path]:
        """Compile, and return the files put in place. New processes pick them up."""
        cmake = find_tool("cmake")
        if cmake is None:
            raise BuildError("Building kernels needs CMake on the PATH: pip install cmake.")
        self._check_folders()
        # Each build has its own folder and ends in renames, so builds need no lock.
        with tempfile.TemporaryDirectory(prefix="anyzero-build-") as tree:
            prefix = Path(tree, "installed")
            prefix.mkdir()
            progress("Configuring")
            _run(progress, cmake, "-S", self.source_dir, "-B", tree, *_options())
            progress("Compiling")
            _run(progress, cmake, "--build", tree, "--parallel")
            _run(progress, cmake, "--install", tree, "--prefix", prefix)
            built = sorted(file for file in prefix.iterdir() if file.is_file())
            if not built:
                raise BuildError(
                    f"The CMake project in {self.source_dir} installed no module. "
                    "It needs install(TARGETS ... LIBRARY DESTINATION .)."
                )
            return [self._publish(file) for file in built]

    def _check_folders(self) -> None:
        if not (self.source_dir / "CMakeLists.txt").is_file():
            raise BuildError(f"{self.source_dir} has no CMakeLists.txt. Reinstall the backend.")
        if not os.access(self.package_dir, os.W_OK):
            raise BuildError(
                f"The kernels go in {self.package_dir}, which you cannot write to. "
                "Build as the user who installed the backend."
            )

    def _publish(self, built: Path) -> Path:
        with tempfile.TemporaryDirectory(dir=self.package_dir) as staging:
            return Path(shutil.copy(built, staging)).replace(self.package_dir / built.name)


def _options() -> list[str]:
    options = ["-DCMAKE_BUILD_TYPE=Release", f"-DPython_EXECUTABLE={sys.executable}"]
    has_generator = "CMAKE_GENERATOR" in os.environ or shutil.which("make")
    if not has_generator and (ninja := find_tool("ninja")):
        options += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]
    return options


def _run(progress: Callable[[str], object], *command: str | Path) -> None:
    output = []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        assert process.stdout is not None
        for line in process.stdout:
            if _COUNTED_STEP.match(line):
                progress(line.rstrip())
            else:
                output.append(line)
    if process.returncode:
        raise BuildError(f"The kernels did not build. The toolchain said:\n{''.join(output)}")
