"""`anyzero as-deepspeed`."""

import json
import os
import signal
import subprocess
import sys

import pytest

from anyzero.compat import standing_in
from tests.cli.commands import SCRIPTS
from tests.support.environments import REPOSITORY

COMMAND = [SCRIPTS / "anyzero", "as-deepspeed"]


def run(*command, **variables):
    environment = {**os.environ, "DS_ACCELERATOR": "cpu", **variables}
    return subprocess.run(
        [*COMMAND, *command], env=environment, capture_output=True, text=True, timeout=300
    )


def test_a_grandchild_finds_anyzero_in_front_of_an_installed_deepspeed(tmp_path):
    files = {
        "deepspeed/__init__.py": "raise SystemExit('the installed one')",
        "deepspeed-0.15.0.dist-info/METADATA": "Name: deepspeed\nVersion: 0.15.0\n",
        "mine.py": "from importlib.metadata import version\nimport deepspeed\n"
        "print(version('deepspeed'), deepspeed.__version__)",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    done = run("sh", "-c", '"$0" -B -m mine; true', sys.executable, PYTHONPATH=str(tmp_path))
    assert (done.stdout.split(), done.stderr) == (["0.20.3+anyzero"] * 2, "")
    left = {str(p.relative_to(tmp_path)): p.read_text() for p in tmp_path.rglob("*") if p.is_file()}
    assert left == files


def test_arguments_and_the_exit_status_pass_as_they_are():
    typed = ["--help", "--", "a b", "", "$HOME", "'\"", "*", "-h", "--x=~", "é"]
    program = "import json, sys; print(json.dumps(sys.argv[1:])); sys.exit(37)"
    done = run(sys.executable, "-c", program, *typed)
    assert (done.returncode, json.loads(done.stdout)) == (37, typed)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_a_signal_reaches_the_command(number):
    command = [*COMMAND, "sh", "-c", "echo ready; exec sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(number)
        assert process.wait(120) == -number


def test_a_command_that_cannot_run_is_named(tmp_path):
    (script := tmp_path / "train.py").touch()
    for command, status, words in [("no-such", 127, "no-such"), (script, 126, "Put `python`")]:
        done = run(command)
        assert done.returncode == status and words in done.stderr
        assert "Traceback" not in done.stderr


def test_deepspeeds_commands_are_anyzeros():
    script = 'deepspeed -h && ds -h && ds_report --help && "$0" -m deepspeed.launcher.runner -h'
    done = run("sh", "-c", script, sys.executable)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("--max_restarts") == 3
    assert "Usage: deepspeed" in done.stdout and "Usage: ds_report" in done.stdout


def test_the_opt_in_distribution_is_the_same_package_and_version():
    site, folder = standing_in._FOLDER / "site", REPOSITORY / "drop-in"
    module = "deepspeed/__init__.py"
    assert (folder / "src" / module).read_text() == (site / module).read_text()
    for file in (folder / "pyproject.toml", REPOSITORY / "core/hatch_build.py"):
        assert f'"{standing_in.VERSION}"' in file.read_text()
