"""The order of batches by token count: samples go into packs of up to `max_tokens` tokens."""

import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from anyzero.config.data_schema import DynamicBatching
from anyzero.engine.data.index_files import Integers
from anyzero.engine.data.order import GlobalBatch, Pack, Position
from anyzero.engine.data.tokens import TokenCounts
from anyzero.errors import warn

_MOST_PADDING = 0.05


class TokenPacks:
    """An order whose packs are the same on any number of ranks.

    In the random order, the samples are sorted by length and cut into packs, and those are
    shuffled. Each epoch also shuffles the samples of equal length.
    """

    keeps_neighbours = True

    def __init__(
        self,
        counts: TokenCounts,
        section: DynamicBatching,
        seed: int,
        together: int,
        chosen: Sequence[int] | None = None,
    ) -> None:
        """`together` neighbouring packs are shuffled as one, since they may share a micro-batch."""
        self._counts, self._section, self._seed, self._together = counts, section, seed, together
        lengths = counts.lengths
        samples = np.arange(len(lengths)) if chosen is None else np.asarray(chosen, np.int64)
        self._samples = samples[lengths[samples] <= section.max_tokens]
        is_sorted = section.sequence_picking_order != "dataloader"
        if is_sorted:
            self._samples = self._samples[np.argsort(lengths[self._samples], kind="stable")]
        bounds = _cut(lengths[self._samples].tolist(), section, is_sorted)
        self._bounds = bounds[bounds[:, 1] - bounds[:, 0] >= section.min_batch_size]
        self._arranged: tuple[Any, Integers, Integers] | None = None
        if too_long := len(samples) - len(self._samples):
            warn(
                f"{too_long} of the {len(samples)} samples are left out, since they are longer "
                f"than dynamic_batching.max_tokens. The longest has {lengths[samples].max()}."
            )
        if too_few := len(self._samples) - int(np.diff(self._bounds).sum()):
            warn(
                f"{too_few} of the {len(samples)} samples are left out, since their packs would "
                "have fewer than dynamic_batching.min_batch_size."
            )

    @cached_property
    def identity(self) -> dict[str, Any]:
        packing = np.concatenate([self._samples, self._bounds.ravel()])
        return {
            "order": f"by token count, {self._section.sequence_picking_order}",
            "number of samples": len(self._counts.lengths),
            "seed": self._seed,
            "max_tokens": self._section.max_tokens,
            "checksum of the packs": f"{zlib.crc32(packing.data):08x}",
        }

    def packs_per_epoch(self) -> int:
        return len(self._bounds)

    def padding(self) -> float:
        """The share of padding, if each pack is padded to its longest sample."""
        lengths = self._counts.lengths[self._samples]
        packs = [lengths[start:stop] for start, stop in self._bounds]
        padded = sum(int(pack.max()) * len(pack) for pack in packs)
        return 1 - sum(int(pack.sum()) for pack in packs) / max(1, padded)

    def take(self, position: Position, size: int) -> GlobalBatch | None:
        epoch, offset, state = position
        together = state[0] if offset else self._together  # an epoch keeps the order it began in
        samples, bounds = self._arrange(epoch, together)
        packs = [
            Pack(samples[start:stop].tolist(), int(self._counts.terms[samples[start:stop]].sum()))
            for start, stop in bounds[offset : offset + size]
        ]
        end = Position(epoch, offset + len(packs), (together,))
        return GlobalBatch(packs, end) if packs else None

    def _arrange(self, epoch: int, together: int) -> tuple[Integers, Integers]:
        """The epoch's samples, and the bounds of its packs among them."""
        if self._section.sequence_picking_order != "random":
            return self._samples, self._bounds
        if not self._arranged or self._arranged[0] != (epoch, together):
            generator = np.random.default_rng([self._seed, epoch])
            samples = generator.permutation(self._samples)
            samples = samples[np.argsort(self._counts.lengths[samples], kind="stable")]
            whole = len(self._bounds) - len(self._bounds) % together
            runs = generator.permutation(self._bounds[:whole].reshape(-1, together, 2))
            bounds = np.concatenate([runs.reshape(-1, 2), self._bounds[whole:]])
            self._arranged = (epoch, together), samples, bounds
        return self._arranged[1:]


def _cut(lengths: list[int], section: DynamicBatching, is_sorted: bool) -> Integers:
    """The start and the stop of each pack. Of sorted lengths, a pack ends before it pads much."""
    most_samples = section.max_batch_size or len(lengths)
    bounds, start, tokens = [], 0, 0
    for index, length in enumerate(lengths):
        count = index - start
        is_full = tokens + length > section.max_tokens or count == most_samples
        pads = is_sorted and tokens + length <= (1 - _MOST_PADDING) * length * (count + 1)
        if count and (is_full or (pads and length and count >= section.min_batch_size)):
            bounds.append((start, index))
            start, tokens = index, 0
        tokens += length
    if lengths:
        bounds.append((start, len(lengths)))
    return np.array(bounds, np.int64).reshape(-1, 2)
