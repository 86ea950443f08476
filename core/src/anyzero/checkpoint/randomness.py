"""The random number generators that a training script draws from."""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from anyzero.checkpoint.manifest import Rank
from anyzero.checkpoint.team import Team
from anyzero.checkpoint.values import Encoder
from anyzero.zero.transport import Transport


class Generator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], None]


def generators(transport: Transport) -> dict[str, Generator]:
    accelerator = transport.accelerator
    return {
        "python": Generator(random.getstate, random.setstate),
        "numpy": Generator(lambda: np.random.get_state(legacy=False), np.random.set_state),
        f"torch/{transport.device.type}": Generator(
            accelerator.get_rng_state, accelerator.set_rng_state
        ),
        "torch/cpu": Generator(torch.get_rng_state, torch.set_rng_state),
    }


def documents(encoder: Encoder, transport: Transport) -> dict[str, str]:
    """The generators' present states. Equal ones get the same name."""
    return {name: encoder.value(each.get(), name) for name, each in generators(transport).items()}


def documents_to_load(saved: Sequence[Rank], team: Team, transport: Transport) -> dict[str, str]:
    """A new rank joins a sequence that all the old ones shared, if it is in step with rank 0 now.

    One old rank shares every sequence with itself, so the past alone cannot tell. Collective.
    """
    is_growing = transport.ranks > len(saved)
    present = team.each(lambda: documents(Encoder(), transport)) if is_growing else []
    if team.rank < len(saved):
        return saved[team.rank].random
    return {
        name: document
        for name, document in saved[0].random.items()
        if all(other.random.get(name) == document for other in saved)
        and present[team.rank].get(name) == present[0].get(name)
    }
