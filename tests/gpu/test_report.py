"""The report of a GPU run is written whatever becomes of its parts. This needs no GPU."""

import sys

from tests.gpu import report
from tests.gpu.report import Part
from tests.support.environments import REPOSITORY


def python(name, code, limit=60):
    return Part(name, [sys.executable, "-S", "-u", "-c", code], limit)


def test_a_part_that_fails_or_hangs_stops_no_other(tmp_path):
    rounds = [
        [python("hangs", "import time; time.sleep(600)", limit=0.2), Part("absent", ["/none"], 60)],
        [python("fails", "raise SystemExit('the cause')"), python("works", "print('a figure')")],
    ]
    assert not report.run(rounds, tmp_path / "report.md", seconds=600)
    outcomes = [part.outcome for each in rounds for part in each]
    assert outcomes == ["TIMED OUT", "FAILED", "FAILED", "passed"]
    lines = (tmp_path / "report.md").read_text().splitlines()
    assert {"the cause", "a figure", "## hangs: TIMED OUT"} <= set(lines)


def test_parts_for_which_no_time_is_left_are_listed(tmp_path):
    assert not report.run([[python("late", "")]], tmp_path / "report.md", seconds=0)
    assert "| late | not run |" in (tmp_path / "report.md").read_text()


def test_the_plan_names_only_files_and_targets_that_exist(monkeypatch):
    monkeypatch.setattr(report, "_count_gpus", lambda: 2)
    words = {word for each in report.plan([], 600) for part in each for word in part.command}
    files = {word for word in words if word.endswith(".py")}
    assert len(files) == 4 and all((REPOSITORY / file).is_file() for file in files)
    for target in (word for word in words if word.startswith("gpu-")):
        assert f"\n{target}:" in (REPOSITORY / "Makefile").read_text()
