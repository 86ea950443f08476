"""The example of model parallelism prints one process's losses on any mesh."""

import re
from functools import cache

import pytest

from tests.support.environments import launch_arguments
from tests.test_examples import run

SCRIPT = ("examples/split_model.py", "--steps=3")


def losses_in(output):
    return [float(loss) for loss in re.findall(r"^step \d+: loss (.*)$", output, re.M)]


@cache
def losses_alone():
    return losses_in(run(*SCRIPT))


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, "--pipeline 2 --stage 3"),
        pytest.param(2, "--tensor 2", marks=pytest.mark.sweep),
        pytest.param(4, "--sequence 2 --experts 4", marks=pytest.mark.sweep),
    ],
)
def test_each_command_prints_the_same_losses(ranks, options):
    output = run(*launch_arguments(ranks), *SCRIPT, *options.split())
    assert len(losses_alone()) == 3 and losses_alone()[-1] < losses_alone()[0]
    assert losses_in(output) == pytest.approx(losses_alone(), abs=2e-3)
    kept, weights = re.search(r"keeps ([\d,]+) of the model's ([\d,]+)", output).groups()
    assert int(kept.replace(",", "")) < 0.7 * int(weights.replace(",", ""))
