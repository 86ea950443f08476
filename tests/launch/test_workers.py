"""How a host's workers are stopped, with processes that only sleep."""

import json
import signal
import subprocess

import pytest

from anyzero.tools.launch.job import LOOPBACK, JobSpec
from anyzero.tools.launch.workers import WorkerProcess, Workers


@pytest.mark.parametrize(
    ("saves", "error", "expected"),
    [
        (True, None, signal.SIGKILL),
        (True, {"text": "its peer died", "is_effect": True}, signal.SIGKILL),
        (True, {"text": "a bug", "is_effect": False}, signal.SIGTERM),
        (None, {"text": "its peer died", "is_effect": True}, signal.SIGTERM),
    ],
)
def test_under_auto_dir_a_restart_waits_only_for_the_rank_that_caused_it(
    tmp_path, saves, error, expected
):
    (tmp_path / "saves").write_text(json.dumps(saves))
    (tmp_path / "error").write_text(json.dumps(error))
    job = JobSpec({"a": [0]}, [], [], False, LOOPBACK, 1, 1, False, None, None)
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as process:
        Workers(job, 0, [WorkerProcess(0, process, tmp_path)], "").stop()
        assert process.wait() == -expected
