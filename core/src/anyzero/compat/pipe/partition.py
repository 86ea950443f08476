"""DeepSpeed's way of dividing weighted layers among stages."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from anyzero.compat.scripts import partition_uniform


class _Division(NamedTuple):
    bounds: list[int]
    lightest: float
    heaviest: float


def partition_balanced(weights: Sequence[float], num_parts: int) -> list[int]:
    """The bounds of that many runs, whose heaviest and lightest differ little in weight.

    Among equals the last bound is the latest, so that a script gets the stages it has always had.
    """
    count, sums = len(weights), list(accumulate(weights, initial=0))
    if count <= num_parts:
        return partition_uniform(count, num_parts)
    best = {0: _Division([0], math.inf, 0)}  # for the first so many items, in the runs so far
    for _ in range(num_parts):
        shorter, best = best, {}
        for stop in range(min(shorter) + 1, count + 1):
            runs = [(d, sums[stop] - sums[at]) for at, d in reversed(shorter.items()) if at < stop]
            options = [(min(d.lightest, run), max(d.heaviest, run), d.bounds) for d, run in runs]
            lightest, heaviest, bounds = min(options, key=lambda option: option[1] - option[0])
            best[stop] = _Division([*bounds, stop], lightest, heaviest)
    return best[count].bounds
