"""How much is gathered before its use, and how much stays gathered after it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from anyzero.config.zero_schema import Zero
from anyzero.errors import ConfigError
from anyzero.zero.plan.blueprint import Blueprint, FlatPlan

MOST_UNITS_AHEAD = 8
_LARGEST_SHARE_AHEAD = 1 / 4  # configs give sizes that would make a small model whole


def prefetch_size(zero: Zero, default: int, sharded_numel: int) -> float:
    """The elements that may be gathered ahead. One unit may be, however large it is."""
    asked = default if zero.prefetch_bucket_size is None else zero.prefetch_bucket_size
    return min(asked, sharded_numel * _LARGEST_SHARE_AHEAD)


def units_kept(zero: Zero, units: Sequence[Sequence[FlatPlan]]) -> list[int]:
    """The indices of those that fit in the budget, from the first on. All ranks find the same.

    Each rank of a pipeline has the whole budget for its own. Unless it is given, it has no limit
    there, since every micro-batch would gather the stage again. But to keep encoded weights
    decoded would undo their saving.
    """
    budget: float = zero.keep_gathered_bytes
    is_pipeline = any(flat.pipeline_rank is not None for flats in units for flat in flats)
    is_encoded = any(flat.format for flats in units for flat in flats)
    if is_pipeline and not is_encoded and "keep_gathered_bytes" not in zero.model_fields_set:
        budget = math.inf
    kept, spent = [], Counter[int | None]()
    for index, flats in enumerate(units if budget else ()):
        needed = Counter[int | None]()
        for flat in flats:
            needed[flat.pipeline_rank] += nominal_bytes([flat])
        if all(spent[rank] + nbytes <= budget for rank, nbytes in needed.items()):
            kept.append(index)
            spent += needed
    return kept


def units_held(sizes: Sequence[int], budget: float, in_flight: int) -> list[int]:
    """The indices of the units that `generate` keeps whole, given each one's bytes.

    They leave room in the budget to stream the rest, `in_flight` at a time. The largest are held
    first, since the largest of the rest decides how much room that takes.
    """
    held = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    held_bytes, streaming_bytes = sum(sizes), 0
    while held and held_bytes + streaming_bytes > budget:
        nbytes = sizes[held.pop()]
        held_bytes, streaming_bytes = held_bytes - nbytes, in_flight * nbytes
    return sorted(held)


def check_generation_budget(blueprint: Blueprint) -> None:
    budget = blueprint.policy.config.zero_optimization.generation_gathered_bytes
    units = defaultdict[int, list[FlatPlan]](list)
    for flat in blueprint.flats:
        if flat.unit is not None:
            units[flat.unit].append(flat)
    largest = max(units.values(), key=nominal_bytes, default=[])
    if budget and budget < (needed := nominal_bytes(largest)):
        raise ConfigError(
            f"zero_optimization.generation_gathered_bytes is {budget:,.0f}, but the unit of "
            f"{largest[0].layout} is gathered as one, and takes {needed:,} bytes. Give at least "
            "that, or leave the key out to have it chosen from the free memory."
        )


def nominal_bytes(flats: Iterable[FlatPlan]) -> int:
    """What they take when whole. It is the same on every rank, even if their boxes are not."""
    return sum(flat.nominal_size * flat.dtype.itemsize for flat in flats)
