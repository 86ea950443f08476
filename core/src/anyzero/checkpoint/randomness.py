"""The random number generators that a training script draws from."""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from anyzero.checkpoint.manifest import Rank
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


def document_for(rank: int, generator: str, saved: Sequence[Rank]) -> str | None:
    """A new rank joins a sequence that all the others shared, and otherwise keeps its own."""
    if rank < len(saved):
        return saved[rank].random.get(generator)
    documents = {other.random.get(generator) for other in saved}
    return documents.pop() if len(documents) == 1 else None
