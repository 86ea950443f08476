"""Ascend's syntax for visible devices."""

import re
from itertools import pairwise

VARIABLE = "ASCEND_RT_VISIBLE_DEVICES"


def problem_with(listing: str) -> str | None:
    """Ascend gives no error for a bad list. It just shows fewer devices, or none."""
    if not listing:
        return f"{VARIABLE} is empty, which hides every device. List some, or leave it unset"
    if not re.fullmatch(r"[0-9]+(,[0-9]+)*", listing):
        return f"{VARIABLE} takes only numbers and commas, such as 0,1, and not {listing!r}"
    indices = [int(entry) for entry in listing.split(",")]
    if any(later <= earlier for earlier, later in pairwise(indices)):
        ascending = ",".join(map(str, sorted(set(indices))))
        return f"{VARIABLE} must be strictly ascending. Give {ascending} in place of {listing}"
    return None
