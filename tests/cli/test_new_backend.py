import json
import re
import shlex
import shutil
import subprocess

import pytest

from tests.cli.commands import SCRIPTS, invoke
from tests.plugins.fakes import call_within
from tests.support.environments import REPOSITORY, launch_arguments
from tests.support.parity import Recipe, adamw, assert_matches_reference, train_each
from tests.support.ranks import run_ranks

TRAIN = """
import anyzero, torch
torch.manual_seed(0)
model = torch.nn.Linear(7, 1)
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.05}},
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
engine, losses = anyzero.initialize(model=model, config=config)[0], []
for _ in range(30):
    loss = (engine(torch.ones(4, 7)) - 5).square().mean()
    engine.backward(loss)
    engine.step()
    losses.append(loss.item())
assert losses[-1] < losses[0] / 4, losses
print(type(anyzero.get_accelerator()).__name__)
"""


@pytest.mark.parametrize(
    "name",
    ["", "my-chip", "9x", "a b", "../up", "x\n", "_x", "x_", "class", "çip", 'x"+y', "cpu", "CPU"],
)
def test_a_bad_name_is_refused_and_nothing_is_written(tmp_path, name):
    result = invoke("new-backend", name, tmp_path / "new")
    assert result.exit_code == 1 and repr(name) in result.output
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("occupant", ["README.md", ".hidden"])
def test_a_folder_that_is_not_empty_is_refused(tmp_path, occupant):
    (tmp_path / occupant).write_text("mine")
    result = invoke("new-backend", "acme", tmp_path)
    assert result.exit_code == 1 and "is not empty" in result.output
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("folder", ["file", "file/below"])
def test_a_file_in_the_way_is_refused(tmp_path, folder):
    (tmp_path / "file").write_text("mine")
    result = invoke("new-backend", "acme", tmp_path / folder)
    assert result.exit_code == 1 and str(tmp_path / "file") in result.output
    assert (tmp_path / "file").read_text() == "mine"


def test_the_printed_command_installs_the_folder_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = "[red] it's $HOME; x"
    lines = invoke("new-backend", "acme", folder).output.splitlines()
    assert shlex.split(lines[1]) == ["pip", "install", str(tmp_path.resolve() / folder)]


@pytest.mark.parametrize("name", ["x", "Acme_Neural_Engine_2"])
def test_the_generated_code_is_clean(tmp_path, name):
    assert invoke("new-backend", name, tmp_path).exit_code == 0
    assert (tmp_path / f"src/anyzero_{name.lower()}/plugin.py").is_file()
    for command in (
        ["ruff", "check", "--no-cache", "--extend-select", "B,E,F,I,RUF,SIM,UP", "."],
        ["ruff", "format", "--no-cache", "--check", "."],
        [
            "clang-format",
            f"--style=file:{REPOSITORY}/.clang-format",
            "-n",
            "-Werror",
            "csrc/norm.cpp",
        ],
    ):
        subprocess.run([SCRIPTS / command[0], *command[1:]], cwd=tmp_path, check=True)


def test_it_neither_pins_a_release_of_anyzero_nor_asks_an_index_for_one(tmp_path):
    invoke("new-backend", "acme", tmp_path)
    project = (tmp_path / "pyproject.toml").read_text()
    assert re.findall(r'"(anyzero\b[^"]*)"', project) == ["anyzero-acme"]


def test_uncompiled_it_trains_like_plain_torch_on_three_ranks(site, tmp_path):
    invoke("new-backend", "acme", tmp_path / "acme")
    shutil.copytree(tmp_path / "acme/src", site.folder, dirs_exist_ok=True)
    site.add_distribution("anyzero-acme", "anyzero", "acme = anyzero_acme.plugin", "unused", "")
    recipe = Recipe(optimizer=adamw, clipping=0.5)
    job = (call_within, site.folder, train_each, recipe, [0, 3])
    assert_matches_reference(recipe, run_ranks(3, *job, env={"DS_ACCELERATOR": "acme"}))


def report_of(environment, **env):
    return json.loads(environment.run("anyzero", "report", "--json", "--check", env=env).stdout)


def train_in(environment, ranks, **env):
    script = environment.folder / "train.py"
    script.write_text(TRAIN)
    return environment.run("python", *launch_arguments(ranks), script, env=env).stdout


@pytest.mark.install
def test_a_vendor_starts_from_green_with_the_core_alone(environment, tmp_path):
    folder = tmp_path / "my backend"
    environment.pip_install(REPOSITORY / "core", "pytest")
    environment.run("anyzero", "new-backend", "acme", folder)
    environment.pip_install(folder)

    report = report_of(environment, DS_ACCELERATOR="acme")
    assert report["selected"] == "acme"
    assert report["backends"]["acme"]["ops"]["norm"]["implementation"] == "native"
    assert "./core[cpu]" in report["not_installed"]["cpu"]["install"]
    environment.run("anyzero", "conformance", "--backend", "acme")
    environment.run("pytest", cwd=folder)
    assert train_in(environment, 3, DS_ACCELERATOR="acme").count("AcmeAccelerator") == 3


@pytest.mark.install
def test_without_a_compiler_everything_works_and_build_catches_up(environment, tmp_path):
    folder = tmp_path / "acme"
    no_compiler = {"CXX": str(tmp_path / "absent"), "CC": str(tmp_path / "absent")}
    environment.pip_install(f"{REPOSITORY}/core[cpu]", env=no_compiler)
    environment.run("anyzero", "new-backend", "acme", folder)
    environment.pip_install(folder, env=no_compiler)
    shutil.rmtree(folder)

    report = report_of(environment, PATH="")
    assert report["selected"] == "cpu"
    for name in ("cpu", "acme"):
        norm = report["backends"][name]["ops"]["norm"]
        assert norm["implementation"] == "reference" and f"anyzero build {name}" in norm["reason"]
        assert train_in(environment, 2, DS_ACCELERATOR=name, PATH="").count("Accelerator") == 2
    too_early = environment.run("anyzero", "build", "acme", env=no_compiler, check=False)
    assert too_early.returncode == 1 and "need a C++ compiler" in too_early.stderr

    environment.run("anyzero", "build")
    for backend in report_of(environment)["backends"].values():
        assert backend["ops"]["norm"]["implementation"] == "native"
