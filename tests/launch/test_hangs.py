"""Real launches in which a rank hangs, is slow, is only busy, or has a bug."""

import re
from pathlib import Path

import pytest

from tests.launch.support import free_port, launch, survivors, wait_until

MISBEHAVER = str(Path(__file__).with_name("misbehaver.py"))
TIMEOUT = 4
WHY = {
    "sleeps": "no progress for 4 seconds, and other ranks wait for it",
    "holds_the_gil": "holds the GIL",
    "stops": "has been stopped",
}


def misbehave(folder, ranks, attempts, *flags, collectives=None):
    env = {"PYTHON_LONG_SECONDS": str(1.5 * TIMEOUT)}
    env |= {"ANYZERO_CPU_COLLECTIVES": collectives} if collectives else {}
    flags = ["--num_gpus", ranks, "--master_port", free_port(), *flags]
    flags += ["--max_restarts", len(attempts) - 1]
    ending = launch(folder, *flags, MISBEHAVER, *attempts, env=env)
    wait_until(lambda: not survivors(folder))
    return ending


@pytest.mark.parametrize(
    ("ranks", "collectives", "long_work"),
    [
        (2, None, "evaluates"),
        pytest.param(3, "gloo", "evaluates,is_excused", marks=pytest.mark.sweep),
    ],
)
def test_each_hang_is_named_with_its_stack_and_long_work_is_none(
    tmp_path, ranks, collectives, long_work
):
    attempts, flags = [*WHY, f"{long_work},is_slow"], ["--hang_timeout", TIMEOUT]
    status, output = misbehave(tmp_path, ranks, attempts, *flags, collectives=collectives)
    assert status == 0, output
    hangs = re.findall(r"Rank (\d) on localhost hangs: (.*)\nIts stack.*\n(.*)", output)
    assert len(hangs) == output.count("hangs:") == len(WHY), output
    for (rank, why, innermost), function in zip(hangs, WHY, strict=True):
        assert int(rank) == ranks - 1 and WHY[function] in why, output
        assert "misbehaver.py" in innermost and innermost.endswith(f"in {function}"), output
    assert re.findall(r"Rank (\d) on localhost is slow", output) == [str(ranks - 1)], output


def test_a_bug_ends_the_job_with_its_first_traceback(tmp_path):
    status, output = misbehave(tmp_path, 2, ["raises", "raises"])
    assert status == 1
    last_words = output.partition("The first failure was this. ")[2]
    assert last_words.startswith("Rank 1 on localhost"), output
    assert "in raises" in last_words and "ValueError: the bug of attempt 0" in last_words
    assert "attempt 1" not in last_words and "failed 2 times in a row" in last_words
