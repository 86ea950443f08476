"""Which rank holds which part of a split model's state, as a checkpoint records it."""

from collections import defaultdict
from functools import cached_property

from torch import nn

from anyzero.checkpoint.format.boxes import Runs
from anyzero.checkpoint.format.manifest import checksum
from anyzero.checkpoint.state.model import plain_name
from anyzero.mesh.param_spec import Box, Split
from anyzero.zero.model import ShardedModel
from anyzero.zero.params.boxes import Boxes
from anyzero.zero.sharded_param import boxes_by_tensor


class SplitLayout:
    """Every rank's boxes of a module's tensors. It is the same on all ranks, and sends nothing."""

    def __init__(self, module: nn.Module, sharded: ShardedModel) -> None:
        self._ranks, found = sharded.transport.mesh.size, boxes_by_tensor(sharded)
        parameters = module.named_parameters(remove_duplicate=False) if found else ()
        buffers = module.named_buffers(remove_duplicate=False) if found else ()
        self.buffers: dict[str, Boxes] = {plain_name(n): found[b] for n, b in buffers if b in found}
        """Those that are split, by their names in a checkpoint."""
        split = {plain_name(n): found[p] for n, p in parameters if p in found} | self.buffers
        self._splits = {name: boxes.split for name, boxes in split.items()}
        # Tensors that are split alike share one record, so a large model has few to go through.
        self._different: dict[int, Split] = {id(split): split for split in self._splits.values()}

    @cached_property
    def numbers(self) -> dict[Runs, int]:
        """A number for each box that has some of its tensor, but not all of it."""
        parts = dict.fromkeys(
            box.ranges
            for split in self._different.values()
            for box in dict.fromkeys(split.boxes)
            if not box.is_empty and box != Box.whole(split.shape)
        )
        return {box: number for number, box in enumerate(parts)}

    def number_of(self, boxes: Boxes | None) -> int | None:
        """That of this rank's box, or `None` if it is the whole tensor."""
        if boxes is None or boxes.box == Box.whole(boxes.split.shape):
            return None
        return self.numbers.get(boxes.box.ranges)

    @cached_property
    def digest(self) -> str | None:
        """It is the same for two jobs whose ranks hold the same boxes, and `None` if none does."""
        digests = {key: checksum(repr(split).encode()) for key, split in self._different.items()}
        named = sorted((name, digests[id(split)]) for name, split in self._splits.items())
        return checksum(repr(named).encode()) if named else None

    def holders_of(self, name: str) -> list[int]:
        """The ranks that keep a buffer with no spec, or some extra state, up to date.

        They are those that hold something of the nearest module around it that has split tensors.
        """
        while name and name not in self._holders:
            name = name.rpartition(".")[0]
        return sorted(self._holders.get(name) or range(self._ranks))

    @cached_property
    def _holders(self) -> dict[str, set[int]]:
        """For each module that has split tensors, the ranks that hold something of them."""
        below = defaultdict[str, set[int]](set)
        for name, split in self._splits.items():
            while name:
                name = name.rpartition(".")[0]
                below[name].add(id(split))
        holders = {
            key: {rank for rank, box in enumerate(split.boxes) if not box.is_empty}
            for key, split in self._different.items()
        }
        return {name: set().union(*map(holders.__getitem__, keys)) for name, keys in below.items()}
