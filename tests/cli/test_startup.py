"""What keeps the commands quick. benchmarks/startup.py has the times."""

import subprocess
import sys

import pytest

from tests.cli.commands import run_script

HEAVY = {"torch", "numpy"}


def imported_in(import_log):
    return {line.rpartition("|")[2].strip() for line in import_log.splitlines()}


@pytest.mark.parametrize("command", ["", "report", "conformance", "build", "new-backend"])
def test_help_imports_nothing_heavy(site, command):
    done = run_script(site, "anyzero", *command.split(), "--help", PYTHONPROFILEIMPORTTIME="1")
    imported = imported_in(done.stderr)
    assert done.returncode == 0 and "Usage: anyzero" in done.stdout
    assert "typer" in imported and not imported & HEAVY


def test_importing_anyzero_imports_nothing_else():
    program = "import sys, anyzero; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert not imported & HEAVY
    assert not [name for name in imported if name.startswith("anyzero.")]


def test_a_report_imports_torch_once_and_not_the_engine(site):
    log = site.folder / "log"
    (site.folder / "sitecustomize.py").write_text(
        "import sys\n"
        "def note(event, arguments):\n"
        "    if event == 'import' and arguments[0] in ('torch', 'anyzero.engine'):\n"
        f"        with open({str(log)!r}, 'a') as log: print(arguments[0], file=log)\n"
        "sys.addaudithook(note)\n"
    )
    assert run_script(site, "anyzero", "report").returncode == 0
    assert log.read_text().split() == ["torch"]


def test_python_dash_m_is_the_same_command():
    usage = subprocess.check_output([sys.executable, "-m", "anyzero", "--help"], text=True)
    assert "Usage: anyzero" in usage and "new-backend" in usage
