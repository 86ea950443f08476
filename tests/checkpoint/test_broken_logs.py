"""A log that cannot be written fails no save, and hides no failed one."""

import os
import sys
from pathlib import Path

import pytest

from anyzero.checkpoint import progress
from anyzero.checkpoint.save import background
from tests.checkpoint.support import tiny_backward, tiny_engine
from tests.support.ranks import run_alone, run_ranks


def break_logs(how):
    if how == "closed":
        sys.stdout.close()
        sys.stderr.close()
        return
    reader, writer = os.pipe()
    os.close(reader)
    for descriptor in (1, 2):
        os.dup2(os.open("/dev/full", os.O_WRONLY) if how == "full" else writer, descriptor)


def save_without_a_log(folder, how):
    progress.FIRST_SECONDS = 0
    engine = tiny_engine(0, steps_per_print=1)
    break_logs(how)
    tiny_backward(engine)
    engine.step()
    engine.save_checkpoint(folder)
    engine.save_16bit_model(folder)
    assert engine.load_checkpoint(folder)[0]
    if how != "closed":
        sys.stderr.flush()  # as Python does at exit, where a failure changes the status
    tiny_backward(engine)
    assert engine.save_checkpoint(folder)  # which warns


def status_after_a_failed_save(folder, how):
    (folder / "file").touch()
    if (child := os.fork()) == 0:
        try:
            tiny_engine(0, checkpoint={"background": True}).save_checkpoint(folder / "file")
            print("left in the buffer", end="")
            break_logs(how)
            background._report_at_exit()
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.parametrize("how", ["full", "no reader", "closed"])
def test_a_broken_log_changes_no_outcome(tmp_path, how):
    if how == "full" and not Path("/dev/full").exists():
        pytest.skip("there is no /dev/full")
    run_ranks(1, save_without_a_log, tmp_path, how)
    assert run_alone(status_after_a_failed_save, tmp_path, how) == 1
