"""The SYCL kernels, built as `anyzero build` builds them and run on the CPU through OpenCL."""

import subprocess
from pathlib import Path

import pytest

from anyzero.ops import CMakeBuild
from tests.support.environments import REPOSITORY
from tests.vendors import cuda_host_build, xpu_stand_in
from tests.vendors.cuda_kernel_checks import CHECKS
from tests.vendors.cuda_like import HOST_ONLY, ops_in_use, skipped
from tests.vendors.stand_in import OnStandIn

pytestmark = pytest.mark.sycl


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sycl")
    CMakeBuild(source_dir=REPOSITORY / "backends/xpu", package_dir=folder).build()
    queue, source = folder / "libqueue.so", Path(__file__).with_name("queue.cpp")
    subprocess.run(["icpx", "-fsycl", "-shared", "-fPIC", source, "-o", queue], check=True)
    env = {cuda_host_build.VARIABLE: str(folder), xpu_stand_in.QUEUE_VARIABLE: str(queue)}
    return OnStandIn(folder, xpu_stand_in.create, env=env)


def test_they_give_the_references_results(backend):
    assert skipped(backend.conform(ranks=1, only=("ops",))) == HOST_ONLY


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_they_tile_correctly(backend, check):
    backend.run(check)


def test_they_train(backend):
    assert backend.run(ops_in_use) == ["PointerAdam", "PointerNorm"]
    backend.assert_trains()
