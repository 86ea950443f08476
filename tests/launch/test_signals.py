"""Signals to the launcher, with shell scripts for workers."""

import signal
import time
from unittest import mock

import pytest
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from anyzero._launcher_link import ECHO_SECONDS
from anyzero.tools.launch import process
from anyzero.tools.launch._torch_private import passing_signals_to
from anyzero.tools.launch.process import Signals, keeping_handlers
from tests.launch.support import ending, free_port, launching, survivors, wait_until
from tests.support.ranks import run_alone


def running(folder, script, *flags):
    flags = [*flags, "--master_port", free_port(), "--no_local_rank", "--no_python"]
    return launching(folder, *flags, "sh", "-c", script)


def test_sigterm_reaches_the_workers_and_a_second_ends_them_at_once(tmp_path):
    script = "trap ': >asked$RANK' TERM; : >up$RANK; while :; do sleep 0.1; done"
    with running(tmp_path, script, "--num_gpus=2", "--save_timeout=3000") as launcher:
        wait_until(lambda: len(list(tmp_path.glob("up?"))) == 2)
        launcher.terminate()
        wait_until(lambda: len(list(tmp_path.glob("asked?"))) == 2)
        time.sleep(ECHO_SECONDS)
        launcher.terminate()
        assert ending(launcher)[0] == 143
    wait_until(lambda: not survivors(tmp_path))


@pytest.mark.sweep
def test_workers_that_take_too_long_to_save_are_killed(tmp_path):
    with running(tmp_path, "trap '' USR1; touch up; sleep 600", "--save_timeout=1") as launcher:
        wait_until((tmp_path / "up").exists)
        launcher.send_signal(signal.SIGUSR1)
        status, output = ending(launcher)
    assert status == 128 + signal.SIGUSR1 and "did not stop within 1 seconds" in output


def test_the_echo_of_a_sigterm_is_not_a_second():
    signals, is_urgent = Signals(), []
    for now in (100, 100 + ECHO_SECONDS / 2, 100 + ECHO_SECONDS):
        with mock.patch.object(process, "time", mock.Mock(monotonic=lambda now=now: now)):
            signals.receive(signal.SIGTERM)
        is_urgent.append(signals.are_urgent)
    assert is_urgent == [False, False, True]


def signal_while_workers_start(folder):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signals, logs = Signals(), DefaultLogsSpecs(str(folder))
    with signals.listening(), keeping_handlers() as ours, passing_signals_to(ours):
        workers = start_processes("worker", "true", {0: ()}, {0: {}}, logs)
        signal.raise_signal(signal.SIGHUP)
        signal.raise_signal(signal.SIGTERM)
    workers.wait(period=0.05)
    assert signals.received == [signal.SIGTERM]


def test_signals_keep_their_meaning_while_workers_start(tmp_path):
    run_alone(signal_while_workers_start, tmp_path)
