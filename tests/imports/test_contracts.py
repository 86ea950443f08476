"""The import contracts, which `make lint` holds the code to, break when they should."""

import ast
import os
import re
import subprocess
import sys
import sysconfig

import pytest

from tests.support.environments import REPOSITORY

SOURCE_FOLDERS = [REPOSITORY / "core/src", *REPOSITORY.glob("backends/*/src")]

LAYERS = "Imports point one way"
PARTS = "No cycle between the parts of a package"
MODULES = "No cycle between modules"
ONLY_HAL = "Backends import only the HAL"
NO_BACKEND = "The core imports no backend"

TYPING = "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    "
IN_FUNCTION = "def late():\n    "

# The files to write, and the contracts that they break.
CASES = {
    "what is allowed": (
        {
            "anyzero_cpu/a": "import anyzero.errors, anyzero.hal.ops",
            "anyzero/zero/a": "import anyzero.comm, anyzero.hal.ops.interface",
        },
        set(),
    ),
    "upwards, for types": ({"anyzero/hal/a": f"{TYPING}import anyzero.zero"}, {LAYERS}),
    "a package in no layer": ({"anyzero/new/__init__": ""}, {LAYERS}),
    "a cycle, deep down": (
        {
            "anyzero/hal/ops/a": f"{TYPING}import anyzero.hal.ops.b",
            "anyzero/hal/ops/b": f"{IN_FUNCTION}import anyzero.hal.ops.a",
        },
        {PARTS, MODULES},
    ),
    "a cycle of folders": (
        {
            "anyzero/hal/ops/a": "import anyzero.hal.plugins",
            "anyzero/hal/plugins/a": "import anyzero.hal.ops",
        },
        {PARTS},
    ),
    "a cycle through __init__": (
        {"anyzero/__init__": "import anyzero.comm.a", "anyzero/comm/a": "import anyzero"},
        {MODULES},
    ),
    "a backend, of a new package": (
        {"anyzero/zero/new/__init__": "", "anyzero_npu/a": f"{TYPING}import anyzero.zero.new"},
        {ONLY_HAL},
    ),
    "a backend, of the HAL's inside": (
        {"anyzero_sim/__init__": "import anyzero.hal.ops.checks"},
        {ONLY_HAL},
    ),
    "a backend, of the top": ({"anyzero_cuda/a": "from anyzero import initialize"}, {ONLY_HAL}),
    "the core, of a backend": ({"anyzero/cli/a": f"{IN_FUNCTION}import anyzero_cpu"}, {NO_BACKEND}),
}


def source_files():
    return {
        file.relative_to(folder): file for folder in SOURCE_FOLDERS for file in folder.rglob("*.py")
    }


def broken_contracts(folder):
    """With -S, the installed packages cannot stand in for those in the folder."""
    path = os.pathsep.join(map(str, [folder, REPOSITORY, sysconfig.get_path("purelib")]))
    program = "from importlinter.cli import lint_imports_command; lint_imports_command()"
    done = subprocess.run(
        [sys.executable, "-Sc", program, "--no-cache", "--config", REPOSITORY / "pyproject.toml"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    verdicts = dict(re.findall(r"^(.+?) (KEPT|BROKEN)\b", done.stdout, re.M))
    assert set(verdicts) == {LAYERS, PARTS, MODULES, ONLY_HAL, NO_BACKEND}, (
        done.stdout + done.stderr
    )
    broken = {name for name, verdict in verdicts.items() if verdict == "BROKEN"}
    assert bool(done.returncode) == bool(broken)
    return broken


@pytest.mark.parametrize("case", CASES)
def test_each_violation_breaks_its_contract(tmp_path, case):
    sources, broken = CASES[case]
    blanks = dict.fromkeys(source_files(), "")
    for path, source in (blanks | {f"{name}.py": text for name, text in sources.items()}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(source)
    assert broken_contracts(tmp_path) == broken


def imported_modules(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


def test_shipped_code_imports_no_alias_since_the_contracts_cannot_see_through_one():
    files = source_files()
    modules = {".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in files}
    aliases = [
        f"{path}: {name}"
        for path, file in files.items()
        for name in imported_modules(file)
        if name.startswith("anyzero.") and name not in modules
    ]
    assert not aliases
