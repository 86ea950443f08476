"""The random number generators that a training script draws from."""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from anyzero.checkpoint.failures import on_every_rank
from anyzero.checkpoint.format.manifest import Rank
from anyzero.checkpoint.format.values import Encoder
from anyzero.hal.accelerator import Accelerator
from anyzero.mesh.coordinator import Coordinator


class Generator(NamedTuple):
    """A random number generator, as the two functions that get and set its state."""

    get: Callable[[], Any]
    set: Callable[[Any], None]


def generators(accelerator: Accelerator, device: torch.device) -> dict[str, Generator]:
    """Each generator, by its name in a checkpoint."""
    return {
        "python": Generator(random.getstate, random.setstate),
        "numpy": Generator(lambda: np.random.get_state(legacy=False), np.random.set_state),
        f"torch/{device.type}": Generator(accelerator.get_rng_state, accelerator.set_rng_state),
        "torch/cpu": Generator(torch.get_rng_state, torch.set_rng_state),
    }


def documents(encoder: Encoder, generators: Mapping[str, Generator]) -> dict[str, str]:
    """The names of documents that hold the present states. Equal states get the same name."""
    return {name: encoder.value(each.get(), name) for name, each in generators.items()}


def documents_to_load(
    saved: Sequence[Rank], generators: Mapping[str, Generator], coordinator: Coordinator
) -> dict[str, str]:
    """The saved state that each of this rank's generators takes, if any. Collective.

    A rank that the saved job also had takes its own. A new rank takes rank 0's only for a
    generator that the script keeps equal on all ranks: it was equal on all the saved ranks, and it
    equals rank 0's now. The second test is needed since one saved rank always passes the first.
    """
    rank = coordinator.rank
    if coordinator.size <= len(saved):
        return saved[rank].random
    present = on_every_rank(coordinator, lambda: documents(Encoder(), generators))
    if rank < len(saved):
        return saved[rank].random
    return {
        name: document
        for name, document in saved[0].random.items()
        if all(other.random.get(name) == document for other in saved)
        and present[rank].get(name) == present[0].get(name)
    }
