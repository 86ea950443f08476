"""The warning that rounding has undone a write to a quantised weight."""

import warnings
from functools import partial

import torch

from anyzero.errors import AnyzeroWarning

_LOST = (
    "Much of a change to a quantised weight was lost, since it is smaller than the steps between "
    "the weight's codes. To merge adapters exactly, use `anyzero export --merge` or "
    "anyzero.serving.named_weights, or save the merged model inside the GatheredParameters block."
)


def warn_if_mostly_lost(before: torch.Tensor, wanted: torch.Tensor, after: torch.Tensor) -> None:
    """Changes as small as the dtype's rounding do not count: a merge and its undoing leave such."""
    norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
    change, noise = norm(wanted - before), torch.finfo(wanted.dtype).eps / 2 * norm(wanted)
    if (change > noise) & (norm(wanted - after) > change / 2):
        warnings.warn(_LOST, AnyzeroWarning, stacklevel=1)  # only this rank may have seen it
