"""Fit a saved scheduler's state to this run's scheduler. torch's would take any dict at all."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from anyzero.checkpoint._torch_private import INNER_SCHEDULERS
from anyzero.errors import CheckpointError
from anyzero.optim.groups import Pairing

_IN_EVERY_KIND = ("base_lrs", "last_epoch", "verbose")
_PER_GROUP = re.compile(r"(^|_)(lr|momentum)s?(_|$)")


def require_same_kind(saved: Any, saved_class: str | None, scheduler: Any) -> None:
    """Raise unless the state is of this class, or of one with the same keys, such as a wrapper."""
    own, own_class = scheduler.state_dict(), type(scheduler).__name__
    if not (isinstance(saved, Mapping) and isinstance(own, Mapping)):
        return
    if saved_class is None:
        fits = _keys_are_alike(saved, own)
    else:
        fits = saved_class == own_class or _telling_keys(saved) == _telling_keys(own)
    if not (fits and _parts_are_alike(saved, own)):
        raise CheckpointError(
            f"The saved {saved_class or 'scheduler'} is another kind of schedule than this "
            f"{own_class}. Use the scheduler that it was saved from, or pass "
            "load_lr_scheduler_states=False."
        )


def arranged(saved: Any, own: Any, pairing: Pairing) -> Any:
    """The saved state, with each list that has a value for each group put in our groups' order."""
    if not (isinstance(saved, dict) and isinstance(own, dict)):
        return saved
    state = saved.copy()
    for key, theirs in saved.items():
        if not (isinstance(theirs, list) and isinstance(ours := own.get(key), list)):
            continue
        if key == INNER_SCHEDULERS:
            state[key] = [arranged(*parts, pairing) for parts in zip(theirs, ours, strict=True)]
        elif _PER_GROUP.search(str(key)) and len(theirs) == pairing.saved_count:
            state[key] = pairing.arrange(theirs, ours)
    return state


def regrouped(origins: Sequence[tuple[Any, int, int]]) -> Any:
    """One scheduler's state, for groups that come from several schedulers of one kind.

    Each origin is a state, the number of a group in it, and how many groups that state has.
    """
    first, _, count = origins[0]
    state = dict(first)
    for key, values in first.items():
        if key == INNER_SCHEDULERS:
            state[key] = [
                regrouped([(saved[key][part], group, n) for saved, group, n in origins])
                for part in range(len(values))
            ]
        elif isinstance(values, list) and _PER_GROUP.search(str(key)) and len(values) == count:
            state[key] = [saved[key][group] for saved, group, _ in origins]
    return state


def _telling_keys(state: Mapping[Any, Any]) -> set[str]:
    """The keys that tell one kind of scheduler from another."""
    public = {key for key in map(str, state) if key == INNER_SCHEDULERS or key[:1] != "_"}
    return public.difference(_IN_EVERY_KIND)


def _keys_are_alike(saved: Mapping[Any, Any], own: Mapping[Any, Any]) -> bool:
    """Another version of a class may have more keys, or fewer."""
    fewer, more = sorted([_telling_keys(saved), _telling_keys(own)], key=len)
    return fewer <= more and bool(fewer) == bool(more)


def _parts_are_alike(saved: Mapping[Any, Any], own: Mapping[Any, Any]) -> bool:
    theirs, ours = saved.get(INNER_SCHEDULERS, ()), own.get(INNER_SCHEDULERS, ())
    return len(theirs) == len(ours) and all(
        _keys_are_alike(*parts) and _parts_are_alike(*parts)
        for parts in zip(theirs, ours, strict=True)
    )
