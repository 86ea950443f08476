"""Which samples make up each step's batch, and how a batch is dealt to the micro-batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from anyzero.config import BatchSizes


class Position(NamedTuple):
    """A place in the data. It means the same on any number of ranks."""

    epoch: int = 0
    offset: int = 0
    """How many of the epoch's packs come before it."""
    state: tuple[Any, ...] = ()
    """Whatever else the order needs to go on from here: numbers, in nested tuples."""

    def start_of(self, epoch: int) -> "Position":
        return Position(epoch, 0, self.state)


class Pack(NamedTuple):
    """Samples that stay in one micro-batch. Unless batches go by tokens, it is a single one."""

    samples: Sequence[int]
    terms: int = 1
    """How many terms they add to the mean that is the loss."""


@dataclass(frozen=True)
class GlobalBatch:
    """All that one step trains on."""

    packs: Sequence[Pack]
    end: Position

    @property
    def sample_count(self) -> int:
        return sum(len(pack.samples) for pack in self.packs)


class Order(Protocol):
    """A sequence of batches that is a pure function of the position."""

    keeps_neighbours: bool
    """Whether a batch's packs are sorted by length, so that neighbours should go together."""

    @property
    def identity(self) -> dict[str, Any]:
        """What a saved position depends on, by the name under which an error shows it."""

    def packs_per_epoch(self) -> int: ...

    def take(self, position: Position, size: int) -> GlobalBatch | None:
        """The batch of up to `size` packs that begins there, or `None` at the epoch's end."""


class Shuffled:
    """Each sample once in each epoch, in the order of torch's `DistributedSampler`."""

    keeps_neighbours = False

    def __init__(self, length: int, seed: int) -> None:
        self._length, self._seed = length, seed
        self._epoch, self._samples = -1, torch.empty(0)

    @property
    def identity(self) -> dict[str, Any]:
        return {"order": "shuffled", "number of samples": self._length, "seed": self._seed}

    def packs_per_epoch(self) -> int:
        return self._length

    def take(self, position: Position, size: int) -> GlobalBatch | None:
        epoch, start, _ = position
        if epoch != self._epoch:
            generator = torch.Generator().manual_seed(self._seed + epoch)
            self._samples = torch.randperm(self._length, generator=generator, device="cpu")
            self._epoch = epoch
        packs = [Pack((sample,)) for sample in self._samples[start : start + size].tolist()]
        return GlobalBatch(packs, Position(epoch, start + len(packs))) if packs else None


@dataclass(frozen=True)
class Hand:
    """One rank's part of a global batch."""

    batch: GlobalBatch
    micro_batches: list[list[int]]
    terms: list[int]
    shares: tuple[float, ...]
    """Each micro-batch's part of the batch's terms, times the number of ranks."""


def fewest_repeats(packs: int, sizes: BatchSizes) -> int:
    """The accumulation steps for that many packs: fewer than usual, if some would stay empty."""
    needed = math.ceil(packs / (sizes.micro * sizes.ranks))
    return max(needed, min(sizes.accumulation_steps, packs // sizes.ranks))


def deal(batch: GlobalBatch, rank: int, ranks: int, rounds: int, keeps_neighbours: bool) -> Hand:
    """Divide the batch as evenly as can be into `rounds` micro-batches for each rank.

    Every rank must run as many as the others. Where the packs are too few for that, a rank runs
    the first one again, with a share of zero. The gradient is then still that of the batch's mean.
    """
    packs = batch.packs
    size, larger = divmod(len(packs), rounds * ranks)

    def start_of(slot: int) -> int:
        return slot * size + min(slot, larger)

    own = []
    for first in range(0, rounds * ranks, ranks):
        if keeps_neighbours:
            own.append(packs[start_of(first + rank) : start_of(first + rank + 1)])
        else:
            own.append(packs[start_of(first) + rank : start_of(first + ranks) : ranks])
    terms = [sum(pack.terms for pack in each) for each in own]
    all_terms = sum(pack.terms for pack in packs) or 1
    return Hand(
        batch,
        [[sample for pack in each or packs[:1] for sample in pack.samples] for each in own],
        terms,
        tuple(ranks * each / all_terms for each in terms),
    )
