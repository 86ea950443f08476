import json
from pathlib import Path

import pytest

from benchmarks.warm_start import serving
from tests.cli.commands import invoke
from tests.support.ranks import LOOPBACK

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def warm():
    """A launcher whose ranks start at once, since a search starts many."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT), prepend=":")
        with serving("tests.support.models") as launcher:
            patch.undo()
            yield launcher


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The user's, in which commands run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    for name, value in (LOOPBACK | {"DS_ACCELERATOR": "cpu"}).items():
        monkeypatch.setenv(name, value)
    return tmp_path


@pytest.fixture
def tune(folder):
    """Run the tuner, and return its output and its trials."""

    def run(*arguments, status=0):
        result = invoke("tune", *arguments)
        assert result.exit_code == status, result.output
        record = folder / "autotuning_results/trials.json"
        return result.output, json.loads(record.read_text())["trials"] if record.exists() else None

    return run
