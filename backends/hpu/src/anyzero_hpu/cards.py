"""Which card a process gets. It has one for life, named by a module id and not by an index."""

import os
from typing import Any

from anyzero.hal.plugins import NoDevice

VISIBLE = "HABANA_VISIBLE_MODULES"
CHOSEN = "HLS_MODULE_ID"
"""The bridge sets this as it is imported, from LOCAL_RANK, and reads it as it opens the card."""

_MODULE_IDS = frozenset("01234567")


def problem_with(listing: str) -> str | None:
    ids = [entry.strip() for entry in listing.split(",")]
    if _MODULE_IDS.issuperset(ids) and len(set(ids)) == len(ids):
        return None
    return (
        f"{VISIBLE} cannot be {listing!r}. Leave it unset, or list distinct module ids from 0 to "
        "7, as `hl-smi -Q index,module_id -f csv` shows them"
    )


def visible_modules() -> list[int] | None:
    """`None` if nothing restricts them."""
    if (listing := os.environ.get(VISIBLE)) is None:
        return None
    if problem := problem_with(listing):
        raise NoDevice(problem)
    return [int(entry) for entry in listing.split(",")]


def count(hpu: Any) -> int:
    """The bridge's own count includes the cards that the variable hides."""
    present, visible = int(hpu.device_count()), visible_modules()
    return present if visible is None else min(present, len(visible))


def choose(index: int) -> None:
    """Make the bridge's choice for a rank that it did not know of as it was imported."""
    if visible := visible_modules():
        os.environ.setdefault(CHOSEN, str(visible[index]))
    elif int(os.environ.get("WORLD_SIZE", "1")) > 1 or index:
        os.environ.setdefault(CHOSEN, str(index))
    # Otherwise a lone process takes any free card.
