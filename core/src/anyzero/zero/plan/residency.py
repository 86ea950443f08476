"""How much is gathered before its use, and how much stays gathered after it."""

from collections.abc import Sequence

from anyzero.config.zero_schema import Zero
from anyzero.zero.plan.blueprint import FlatPlan

MOST_UNITS_AHEAD = 8
_LARGEST_SHARE_AHEAD = 1 / 4  # configs give sizes that would make a small model whole


def prefetch_size(zero: Zero, default: int, sharded_numel: int) -> float:
    """The elements that may be gathered ahead. One unit may be, however large it is."""
    asked = default if zero.prefetch_bucket_size is None else zero.prefetch_bucket_size
    return min(asked, sharded_numel * _LARGEST_SHARE_AHEAD)


def units_kept(zero: Zero, units: Sequence[Sequence[FlatPlan]]) -> list[int]:
    """The indices of those that fit in the budget, from the first on. All ranks find the same."""
    kept, room = [], zero.keep_gathered_bytes
    for index, flats in enumerate(units if room else ()):
        if (nbytes := sum(flat.nominal_size * flat.dtype.itemsize for flat in flats)) <= room:
            kept.append(index)
            room -= nbytes
    return kept
