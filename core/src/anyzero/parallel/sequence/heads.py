"""Trade every head of a slice for some heads of the whole sequence, and back.

Tensors here have the shape [batch, length, heads, head size].
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from anyzero._torch_private import never_compiled
from anyzero.errors import AnyzeroError
from anyzero.parallel.sequence.slices import Slices
from anyzero.parallel.splitting import shares


class HeadExchange:
    """Which heads each rank attends with, and the two all-to-alls around one attention."""

    def __init__(
        self, slices: Slices, query_heads: int, key_heads: int, keeps_groups: bool = False
    ) -> None:
        """Query heads are shared as evenly as can be, unless it `keeps_groups`: the queries of one
        key-value head then stay together, provided that there is such a head for every rank."""
        if query_heads % key_heads:
            raise AnyzeroError(
                f"Attention has {query_heads} query heads, which cannot be divided between its "
                f"{key_heads} key-value heads."
            )
        self._slices, self._query_heads = slices, query_heads
        ranks, self._rank = slices.communicator.size, slices.communicator.rank
        group = query_heads // key_heads
        unit = group if keeps_groups and key_heads >= ranks else 1
        self._outputs = [
            range(run.start * unit, run.stop * unit) for run in shares(query_heads // unit, ranks)
        ]
        # A rank with no head computes the first, and drops it. So all ranks run the same code.
        self._queries = [run or range(1) for run in self._outputs]
        self._keys = [range(run[0] // group, run[-1] // group + 1) for run in self._queries]
        self.own_heads = self._queries[self._rank]
        self._key_of_query = [h // group - self._keys[self._rank].start for h in self.own_heads]

    def to_heads(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        key_slices: Slices | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """This rank's heads of the whole sequence. Keys may have slices of other lengths."""
        key_slices = key_slices or self._slices
        if key_slices == self._slices and query.dtype == key.dtype == value.dtype:
            runs = [self._queries, self._keys, self._keys]
            query, key, value = _send_heads(self._slices, [query, key, value], runs)
        else:
            (query,) = _send_heads(self._slices, [query], [self._queries])
            (key,), (value,) = (_send_heads(key_slices, [x], [self._keys]) for x in (key, value))
        if len(set(Counter(self._key_of_query).values())) > 1:  # kernels need groups of one size
            key, value = (
                torch.stack([heads[index] for index in self._key_of_query], 2)
                for heads in (key.unbind(2), value.unbind(2))
            )
        return query, key, value

    @never_compiled
    def to_slice(self, output: torch.Tensor) -> torch.Tensor:
        """Every head of this rank's slice, from attention's output for this rank's heads."""
        route = _Route(self._slices, [self._outputs], [(self._query_heads, output.size(3))])
        if not self._outputs[self._rank]:
            output = output[:, :, :0]
        (own,) = _ToSlices.apply(route, output.transpose(0, 1).flatten(2))  # type: ignore[no-untyped-call]
        return own  # type: ignore[no-any-return]


def _send_heads(
    slices: Slices, tensors: Sequence[torch.Tensor], runs: Sequence[Sequence[range]]
) -> list[torch.Tensor]:
    route = _Route(slices, runs, [(tensor.size(2), tensor.size(3)) for tensor in tensors])
    return route.heads_in(_ToHeads.apply(route, *tensors), slices.communicator.rank)  # type: ignore[no-untyped-call]


class _Route:
    """One all-to-all of several tensors, and its transpose.

    What travels between two ranks is a block of the shape [length, batch, width], in which the
    tensors' heads lie side by side. The blocks that a rank receives thus make up the whole
    sequence as they are, and attention reads them with no further copy.
    """

    def __init__(
        self, slices: Slices, runs: Sequence[Sequence[range]], shapes: Sequence[tuple[int, int]]
    ) -> None:
        """For each tensor: every rank's run of its heads, and the number and size of its heads."""
        self._slices, self._runs, self._shapes = slices, runs, shapes
        self._communicator = slices.communicator
        self._widths = [sum(self._widths_at(rank)) for rank in range(self._communicator.size)]

    def heads_in(self, block: torch.Tensor, rank: int) -> list[torch.Tensor]:
        """Each tensor's view of a block of that rank's heads."""
        parts = zip(block.split(self._widths_at(rank), 2), self._runs, self._shapes, strict=True)
        return [
            part.unflatten(2, (len(runs[rank]), size)).transpose(0, 1)
            for part, runs, (_, size) in parts
        ]

    def to_heads(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        batch = len(tensors[0])
        of_slice, of_heads = self._sizes(batch)
        blocks = tensors[0].new_empty(sum(of_slice))
        for index, run, place in self._places(blocks, batch):
            place.copy_(tensors[index][:, :, run])
        received = self._communicator.exchange(blocks, of_slice, of_heads)
        width = self._widths[self._communicator.rank]
        return received.view(self._slices.whole_length, batch, width)

    def to_slices(self, whole: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """A head that several ranks have comes back as their sum."""
        batch = whole.size(1)
        of_slice, of_heads = self._sizes(batch)
        blocks = self._communicator.exchange(whole.reshape(-1), of_heads, of_slice)
        are_shared = [
            sum(map(len, runs)) > heads
            for runs, (heads, _) in zip(self._runs, self._shapes, strict=True)
        ]
        tensors = [
            (whole.new_zeros if is_shared else whole.new_empty)(
                (batch, self._slices.own_length, *shape)
            )
            for is_shared, shape in zip(are_shared, self._shapes, strict=True)
        ]
        for index, run, place in self._places(blocks, batch):
            heads = tensors[index][:, :, run]
            (heads.add_ if are_shared[index] else heads.copy_)(place)
        return tuple(tensors)

    def _widths_at(self, rank: int) -> list[int]:
        pairs = zip(self._runs, self._shapes, strict=True)
        return [len(runs[rank]) * size for runs, (_, size) in pairs]

    def _sizes(self, batch: int) -> tuple[list[int], list[int]]:
        """Of the blocks of this rank's slice, and of the blocks of its heads."""
        own_width = self._widths[self._communicator.rank]
        return (
            [self._slices.own_length * batch * width for width in self._widths],
            [length * batch * own_width for length in self._slices.lengths],
        )

    def _places(
        self, blocks: torch.Tensor, batch: int
    ) -> Iterator[tuple[int, slice, torch.Tensor]]:
        """Each tensor's index, a run of its heads, and their place in the blocks of this slice."""
        for rank, block in enumerate(blocks.split_with_sizes(self._sizes(batch)[0])):
            shaped = block.view(self._slices.own_length, batch, self._widths[rank])
            for index, place in enumerate(self.heads_in(shaped, rank)):
                run = self._runs[index][rank]
                yield index, slice(run.start, run.stop), place


class _ToHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: _Route, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.route = route
        return route.to_heads([tensor.detach() for tensor in tensors])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *_ToSlices.apply(ctx.route, gradient)  # type: ignore[no-untyped-call]


class _ToSlices(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: _Route, whole: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.route = route
        return route.to_slices(whole.detach())

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, _ToHeads.apply(ctx.route, *gradients)  # type: ignore[no-untyped-call]
