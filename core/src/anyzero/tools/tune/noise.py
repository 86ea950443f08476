"""How much of the difference between two trials' times is chance."""

import math
from collections.abc import Sequence

import numpy as np

from anyzero.tools.tune.messages import Measurement

_LEAST = 0.01


def noise_of(runs: Sequence[Sequence[Measurement]]) -> float:
    """The standard deviation of one trial's time, as a share of it. `runs` has each candidate's.

    Other work on the machine shows in steps that differ, or, if it lasts, in trials that do.
    """
    steps = [trial.step_seconds for trials in runs for trial in trials]
    repeated = [[trial.seconds for trial in trials] for trials in runs if len(trials) > 1]
    return max(_LEAST, _between_steps(steps), _between_repeats(repeated))


def _between_steps(trials: Sequence[Sequence[float]]) -> float:
    """A step that is slow in every trial has longer samples, so that does not count."""
    if len(trials) < 2 or (count := min(map(len, trials))) < 2:
        return 0
    logarithms = np.log([steps[:count] for steps in trials])
    logarithms -= logarithms.mean(axis=1, keepdims=True)
    logarithms -= logarithms.mean(axis=0, keepdims=True)
    return math.sqrt(np.square(logarithms).sum() / (len(trials) - 1) / (count - 1))


def _between_repeats(repeated: Sequence[Sequence[float]]) -> float:
    variances = [np.log(seconds).var(ddof=1) for seconds in repeated]
    return math.sqrt(sum(variances) / max(1, len(variances)))
