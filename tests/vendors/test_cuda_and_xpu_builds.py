"""The GPU backends build with or without a toolchain, and the CUDA module imports."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.support.environments import REPOSITORY

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")

SHARED_HEADER = (REPOSITORY / "backends/cpu/csrc/shared/step_math.h").read_bytes()

# With no GPU visible the runtime refuses the launch, with or without a driver.
LOAD = """
from anyzero_cuda.builders import kernels_for
from unittest.mock import MagicMock
module = MagicMock()
module.current_stream().cuda_stream = 0
try:
    kernels_for("cpu", module).load()
except ImportError as error:
    print(error)
"""


def build(backend, folder, env):
    """The sdist, and the wheel made from that alone."""
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder]
    inherited = {k: v for k, v in os.environ.items() if k != "ANYZERO_SKIP_GPU_KERNELS"}
    subprocess.run([*command, REPOSITORY / "backends" / backend], env=inherited | env, check=True)
    [sdist], [wheel] = folder.glob("*.tar.gz"), folder.glob("*.whl")
    return sdist, wheel


@needs_nvcc
@pytest.mark.parametrize(
    "env",
    [
        pytest.param({"CUDAARCHS": "90"}, id="one GPU", marks=pytest.mark.install),
        pytest.param({}, id="every GPU", marks=pytest.mark.sweep),
    ],
)
def test_the_cuda_module_compiles_imports_and_notices_that_it_cannot_launch(tmp_path, env):
    _, wheel = build("cuda", tmp_path, env)
    package = tmp_path / "site"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(package)
    prelude = f"import anyzero_cuda; anyzero_cuda.__path__ = [{str(package / 'anyzero_cuda')!r}]"
    output = subprocess.check_output(
        [sys.executable, "-c", prelude + LOAD],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        text=True,
    )
    assert "do not run on this device (cudaError" in output
    assert "anyzero build cuda" in output


@pytest.mark.install
@pytest.mark.parametrize(("backend", "compiler"), [("cuda", "nvcc"), ("xpu", "icpx")])
def test_a_broken_toolchain_leaves_a_wheel_that_carries_its_sources(tmp_path, backend, compiler):
    broken = tmp_path / compiler
    broken.write_text('#!/bin/sh\ntouch "$0.ran"\nexit 1\n')
    broken.chmod(0o755)
    env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "CUDACXX": str(broken)}
    sdist, wheel = build(backend, tmp_path, env)
    assert (tmp_path / f"{compiler}.ran").exists()
    with tarfile.open(sdist) as archive:
        assert not [member.name for member in archive if member.issym()]
    with zipfile.ZipFile(wheel) as archive:
        assert not [name for name in archive.namelist() if "_native" in name]
        assert archive.read(f"anyzero_{backend}/sources/csrc/shared/step_math.h") == SHARED_HEADER


@pytest.mark.install
def test_the_top_level_project_says_what_it_leaves_out(tmp_path):
    options = [f"-DPython_EXECUTABLE={sys.executable}", "-DANYZERO_SYCL_COMPILER=OFF"]
    output = subprocess.check_output(
        ["cmake", "-S", REPOSITORY, "-B", tmp_path, *options], text=True
    )
    assert "Leaving out the xpu backend" in output
    has_cuda = (tmp_path / "backends/cuda").is_dir()
    assert has_cuda != ("Leaving out the cuda backend" in output)
    assert has_cuda or not shutil.which("nvcc")
