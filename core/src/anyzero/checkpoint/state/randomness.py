"""The random number generators that a training script draws from."""

import random
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import nn

from anyzero.checkpoint.failures import on_every_rank
from anyzero.checkpoint.format.manifest import Rank
from anyzero.checkpoint.format.values import Encoder
from anyzero.hal.accelerator import Accelerator
from anyzero.mesh.axes import DATA_AXES, MeshShape
from anyzero.mesh.generators import Generator, generators_of
from anyzero.mesh.mesh import Mesh

_AXES = {"pp": ("pp",), "dp": DATA_AXES, "sp": ("sp",), "tp": ("tp",)}
_MODEL_AXES = ("pp", "sp", "tp")


def generators(
    model: nn.Module, accelerator: Accelerator, device: torch.device
) -> dict[str, Generator]:
    """Each generator, by its name in a checkpoint."""
    return {
        "python": Generator(random.getstate, random.setstate),
        "numpy": Generator(lambda: np.random.get_state(legacy=False), np.random.set_state),
        f"torch/{device.type}": Generator(accelerator.get_rng_state, accelerator.set_rng_state),
        "torch/cpu": Generator(torch.get_rng_state, torch.set_rng_state),
        **generators_of(model),
    }


def documents(encoder: Encoder, generators: Mapping[str, Generator]) -> dict[str, str]:
    """The names of documents that hold the present states. Equal states get the same name."""
    return {name: encoder.value(each.get(), name) for name, each in generators.items()}


def coordinates(shape: MeshShape, rank: int) -> dict[str, int]:
    """A rank's place in its mesh, as the manifest has it."""
    if shape.size_of(DATA_AXES) == shape.size:
        return {}
    return {n: shape.index_along(a, rank) for n, a in _AXES.items() if shape.size_of(a) > 1}


def documents_to_load(
    saved: Sequence[Rank], generators: Mapping[str, Generator], mesh: Mesh
) -> dict[str, str]:
    """The saved state that each of this rank's generators takes, if any. Collective.

    A rank takes that of the saved rank with its coordinates. If pp, sp or tp has another size now,
    a generator that the script keeps alike along that axis takes the first rank's, and stays alike.

    A rank with new coordinates takes rank 0's only for a generator that the script keeps equal on
    all ranks: it was equal on all the saved ranks, and it equals rank 0's now. The second test is
    needed since one saved rank always passes the first.
    """
    shape, rank = mesh.shape, mesh.rank
    theirs = {_place(each.coordinates or {"dp": r}): each.random for r, each in enumerate(saved)}
    sizes = dict(zip(_AXES, (max(along) + 1 for along in zip(*theirs, strict=True)), strict=True))
    resized = [axis for axis in _MODEL_AXES if sizes[axis] != shape.size_of([axis])]
    own = coordinates(shape, rank) or {"dp": rank}
    if not resized and mesh.data_size <= sizes["dp"]:
        return theirs.get(_place(own), {})

    present = on_every_rank(mesh.coordinator, lambda: documents(Encoder(), generators))
    chosen = {}
    for name in generators:
        states = [each.get(name) for each in present]
        alike = [axis for axis in resized if _are_alike(states, shape.groups_along([axis]))]
        source = theirs.get(_place(own | dict.fromkeys(alike, 0)))
        was_common = len({each.random.get(name) for each in saved}) == 1
        if source is None and was_common and states[rank] == states[0]:
            source = saved[0].random
        if source and name in source:
            chosen[name] = source[name]
    return chosen


def _place(coordinates: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(coordinates.get(axis, 0) for axis in _AXES)


def _are_alike(states: Sequence[object], groups: Sequence[Sequence[int]]) -> bool:
    return all(states[rank] == states[group[0]] for group in groups for rank in group)
