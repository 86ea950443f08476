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
EXCUSED = "is_excused,has_a_slow_disk,saves"


def misbehave(folder, ranks, attempts, *flags, collectives=None):
    env = {"PYTHON_LONG_SECONDS": str(1.5 * TIMEOUT)}
    env |= {"ANYZERO_CPU_COLLECTIVES": collectives} if collectives else {}
    flags = ["--num_gpus", ranks, "--master_port", free_port(), *flags]
    flags += ["--max_restarts", len(attempts) - 1]
    into_a_file = ["sh", "-c", 'exec "$@" >output 2>&1', "sh"]  # which the workers can read
    status, _ = launch(folder, *flags, MISBEHAVER, *attempts, env=env, prefix=into_a_file)
    wait_until(lambda: not survivors(folder))
    return status, (folder / "output").read_text()


@pytest.mark.parametrize(
    ("ranks", "collectives", "ways", "long_work"),
    [
        (2, None, ["sleeps"], "evaluates,is_slow"),
        pytest.param(2, None, ["holds_the_gil", "stops"], EXCUSED, marks=pytest.mark.sweep),
        pytest.param(3, "gloo", [*WHY], f"evaluates,{EXCUSED},is_slow", marks=pytest.mark.sweep),
    ],
)
def test_each_hang_is_named_with_its_stack_and_long_work_is_none(
    tmp_path, ranks, collectives, ways, long_work
):
    attempts, flags = [*ways, long_work], ["--hang_timeout", TIMEOUT]
    status, output = misbehave(tmp_path, ranks, attempts, *flags, collectives=collectives)
    assert status == 0, output
    hangs = re.findall(r"Rank (\d) on localhost hangs: (.*)\nIts stack.*\n(.*)", output)
    assert len(hangs) == output.count("hangs:") == len(ways), output
    for (rank, why, innermost), function in zip(hangs, ways, strict=True):
        assert int(rank) == ranks - 1 and WHY[function] in why, output
        assert "misbehaver.py" in innermost and innermost.endswith(f"in {function}"), output
    slow = [str(ranks - 1)] if "is_slow" in long_work else []
    assert re.findall(r"Rank (\d) on localhost is slow", output) == slow, output
    assert (tmp_path / "synced slowly").exists() == ("has_a_slow_disk" in long_work)


def test_a_bug_ends_the_job_with_its_first_traceback(tmp_path):
    status, output = misbehave(tmp_path, 2, ["raises", "raises"])
    assert status == 1
    last_words = output.partition("The first failure was this. ")[2]
    assert last_words.startswith("Rank 1 on localhost"), output
    assert "in raises" in last_words and "ValueError: the bug of attempt 0" in last_words
    assert "attempt 1" not in last_words and "failed 2 times in a row" in last_words
