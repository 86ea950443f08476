"""Every supported way to install ends in a training script that runs, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.support.environments import REPOSITORY, launch_arguments, new_environment
from tests.support.ports import free_port

pytestmark = pytest.mark.install

SCRIPT = """
import torch, anyzero
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 300), torch.nn.Tanh(), torch.nn.Linear(300, 1))
engine, *_ = anyzero.initialize(model=model, config={
    "train_micro_batch_size_per_gpu": 16,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.003}},
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
})
x, losses = torch.randn(16, 8), []
for _ in range(40):
    loss = (engine(x) - x[:, :1]).square().mean()
    engine.backward(loss)
    engine.step()
    losses.append(loss.item())
assert losses[-1] < losses[0] / 2
builder = anyzero.get_accelerator().create_op_builder("FusedAdamBuilder")
if engine.global_rank == 0:
    print("native:", builder.is_compatible())
"""


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """The working tree as a new clone would have it, under a path with a space."""
    folder = tmp_path_factory.mktemp("source") / "a checkout"
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=REPOSITORY, text=True).split("\0"):
        if (REPOSITORY / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return folder


def train(environment):
    (environment.folder / "train.py").write_text(SCRIPT)
    return environment.run(
        "python", *launch_arguments(2), "train.py", env={"DS_ACCELERATOR": "cpu"}
    )


def assert_trains_natively(environment):
    done = train(environment)
    assert "native: True" in done.stdout
    assert "reference ops" not in done.stderr


@pytest.mark.parametrize(("requirement", "is_bare"), [("./core[cpu]", True), (".", False)])
def test_from_a_checkout(checkout, requirement, is_bare, tmp_path, object_cache):
    environment = new_environment(tmp_path / "venv", object_cache, is_bare)
    environment.pip_install(requirement, cwd=checkout)
    assert_trains_natively(environment)


def test_every_backend_installs_without_its_hardware_or_toolchain(environment, checkout):
    environment.pip_install(".[all]", cwd=checkout, env={"CC": "false", "CXX": "false"})
    report = json.loads(environment.run("anyzero", "report", "--json", "--check").stdout)
    statuses = {name: backend["status"] for name, backend in report["backends"].items()}
    vendors = dict.fromkeys(["cuda", "xpu", "hpu", "npu", "mps"], "no-device")
    assert statuses == {"cpu": "available", **vendors}
    assert (report["selected"], report["versions"]["torch"]) == ("cpu", torch.__version__)


@pytest.mark.parametrize("form", ["git+{}", "anyzero[cpu] @ git+{}#subdirectory=core"])
def test_from_a_git_url(environment, checkout, form):
    url = checkout.as_uri().replace("file:///", "file://localhost/")
    environment.pip_install("--no-cache-dir", form.format(url))
    assert_trains_natively(environment)


def test_from_the_wheels_of_make_dist(environment, checkout):
    # The tests' own environment has the tools, so make is told not to set one up.
    make = ["make", "dist", f"VENV={sys.prefix}", f"--assume-old={sys.prefix}/.tools"]
    # test_cuda_and_xpu_builds.py compiles the CUDA kernels from their sdist.
    variables = environment.variables | {"ANYZERO_SKIP_GPU_KERNELS": "1"}
    subprocess.run(make, cwd=checkout, env=os.environ | variables, check=True)
    assert len(list(checkout.glob("dist/*.tar.gz"))) == len(list(checkout.glob("dist/*.whl"))) > 1
    environment.pip_install("--find-links", checkout / "dist", "anyzero[cpu]==0.1.0+src")
    assert_trains_natively(environment)


def test_with_no_compiler_it_uses_the_reference_ops_and_says_so_once(environment, checkout):
    environment.pip_install("./core[cpu]", cwd=checkout, env={"CC": "false", "CXX": "false"})
    done = train(environment)
    assert "native: False" in done.stdout
    assert done.stderr.count("reference ops") == 1


def assert_stands_in_for_deepspeed(environment, *prefix):
    program = "import deepspeed, importlib.metadata as m; print(m.version('deepspeed'))"
    python = environment.folder / "bin" / "python"
    assert environment.run(*prefix, python, "-c", program).stdout.strip() == "0.20.3+anyzero"
    (environment.folder / "train.py").write_text(SCRIPT.replace("anyzero", "deepspeed"))
    port = str(free_port())
    launch = ["deepspeed", "--num_gpus", "2", "--master_port", port, "train.py"]
    assert "native:" in environment.run(*prefix, *launch, env={"DS_ACCELERATOR": "cpu"}).stdout
    assert "anyzero" in environment.run(*prefix, "ds_report").stdout


def test_it_stands_in_for_deepspeed_for_one_command_or_for_good(environment, checkout):
    environment.pip_install("./core[cpu]", cwd=checkout, env={"CC": "false", "CXX": "false"})
    assert_stands_in_for_deepspeed(environment, "anyzero", "as-deepspeed")
    assert environment.run("python", "-c", "import deepspeed", check=False).returncode

    environment.pip_install("./core[as-deepspeed]", cwd=checkout)
    assert_stands_in_for_deepspeed(environment)
    environment.run("python", "-m", "pip", "uninstall", "--yes", "deepspeed")
    assert environment.run("python", "-c", "import deepspeed", check=False).returncode
    assert not (environment.folder / "bin" / "deepspeed").exists()
