"""Reduce the gradient of an embedding by the rows that some rank has looked up."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from anyzero.hal.collectives import DONE, Handle
from anyzero.mesh.shard_group import ShardGroup
from anyzero.zero.params.flat import Flat
from anyzero.zero.plan.layout import Segment

_INDEX = torch.int32


def sparse_tables(model: nn.Module, all_embeddings: bool) -> set[torch.Tensor]:
    """The weights of the embeddings that have `sparse=True`, or of all embeddings.

    One that is tied to another kind of layer, such as an output head, has no rows to leave out.
    """
    lookups = (nn.Embedding, nn.EmbeddingBag)
    embeddings = (module for module in model.modules() if isinstance(module, lookups))
    wanted = [m for m in embeddings if all_embeddings or getattr(m, "sparse", False)]
    if not wanted:
        return set()
    others = (module for module in model.modules() if not isinstance(module, lookups))
    tied = {parameter for module in others for parameter in module.parameters(recurse=False)}
    weights = (dict(module.named_parameters(recurse=False)).get("weight") for module in wanted)
    return {weight for weight in weights if weight is not None and weight not in tied}


class _Exchange(NamedTuple):
    """A gather of a vector from each rank, with the tensors that it uses."""

    handle: Handle
    everyone: torch.Tensor
    own: torch.Tensor


class RowReduction:
    """A flat's reduction that leaves out the rows of its tables which are zero on every rank.

    The ranks tell each other which rows they have. Each packs those that any has, with the flat's
    other parameters, and the library sums that. Where it would cost more, the flat goes whole.

    The rows are found in the gradient's values, so it does not matter how those came about.
    """

    def __init__(self, flat: Flat, tables: Sequence[Segment]) -> None:
        self._transport, self._shard_range = flat.context.transport, flat.shard_range
        self._tables = tables
        self._others = [segment for segment in flat.layout.segments if segment not in tables]
        self._exchanges: dict[str, _Exchange] = {}
        """Those of a reduction whose sum has not been started yet, by their subjects."""

    @staticmethod
    def of(flat: Flat, tables: Collection[torch.Tensor]) -> "RowReduction | None":
        """One for the flat, if it has any of the tables, and other ranks to reduce them with."""
        if flat.group.ranks.size == 1 or flat.group.summed:
            return None
        members = zip(flat.parameters, flat.layout.segments, strict=True)
        found = [s for p, s in members if p in tables and len(s.shape) == 2 and s.shape.numel()]
        found = [table for table in found if table.shape[0] < torch.iinfo(_INDEX).max]
        return RowReduction(flat, found) if found else None

    @torch.inference_mode(False)  # gloo's threads may not write to tensors made in it
    @torch.no_grad()
    def reduce(
        self,
        subject: str,
        shard: torch.Tensor,
        whole: torch.Tensor,
        group: ShardGroup,
        *,
        may_resume: bool = False,
    ) -> Handle:
        """As `Transport.reduce`. The host waits for the device, to learn how much is to be sent.

        That takes up to three collectives. If this rank raises between them, the others go on to
        the next, so a call that `may_resume` joins them there. Its `whole` must be all zeros.
        """
        if not may_resume:
            self._exchanges.clear()
        handle = self._start(subject, shard, whole, group)
        self._exchanges.clear()
        return handle

    def _start(
        self, subject: str, shard: torch.Tensor, whole: torch.Tensor, group: ShardGroup
    ) -> Handle:
        if (rows := self._rows_of_any_rank(subject, shard, whole, group)) is None:
            return self._transport.reduce(subject, shard, whole, group)
        tables = [table.view(whole) for table in self._tables]
        others = [whole[segment.start : segment.stop] for segment in self._others]
        picked = [table.index_select(0, each) for table, each in zip(tables, rows, strict=True)]
        parts = [*(values.view(-1) for values in picked), *others]
        packed = torch.cat(parts)
        sums = packed.split(list(map(len, parts)))
        handle = self._transport.reduce(subject, packed, packed, group) if len(packed) else DONE
        return _Unpacking(handle, sums, tables, rows, others, shard, whole[self._shard_range])

    def _rows_of_any_rank(
        self, subject: str, shard: torch.Tensor, whole: torch.Tensor, group: ShardGroup
    ) -> list[torch.Tensor] | None:
        """Each table's, in order. `None`, on every rank, if the flat is cheaper to send whole."""
        # An all-reduce sends each element twice, and a reduce-scatter once.
        dense_bytes = whole.nbytes * (2 if shard is whole else 1)

        is_used = [table.view(whole).ne(0).any(1) for table in self._tables]
        own_counts = torch.stack([mask.sum() for mask in is_used])
        counts = self._from_each_rank(f"the row counts of {subject}", own_counts, group)
        longest: list[int] = counts.amax(0).tolist()
        index_bytes = group.ranks.size * sum(longest) * _INDEX.itemsize
        if index_bytes + self._bytes_to_sum(longest, whole.dtype) >= dense_bytes:
            return None

        own_numbers = torch.cat(list(map(_numbers_of, is_used, longest)))
        numbers = self._from_each_rank(f"the rows of {subject}", own_numbers, group)
        rows = list(map(_union, numbers.split(longest, dim=1), map(len, is_used)))
        return rows if self._bytes_to_sum(list(map(len, rows)), whole.dtype) < dense_bytes else None

    def _from_each_rank(self, subject: str, own: torch.Tensor, group: ShardGroup) -> torch.Tensor:
        """A matrix with a row for each rank's vector. It is gathered once for each reduction."""
        if subject not in self._exchanges:
            everyone, handle = own.new_empty(group.ranks.size, len(own)), DONE
            if len(own):
                handle = self._transport.gather_ahead(subject, everyone, own, group.ranks)
            self._exchanges[subject] = _Exchange(handle, everyone, own)
        exchange = self._exchanges[subject]
        exchange.handle.wait()
        return exchange.everyone

    def _bytes_to_sum(self, row_counts: Sequence[int], dtype: torch.dtype) -> int:
        in_rows = sum(n * t.shape[1] for n, t in zip(row_counts, self._tables, strict=True))
        return 2 * dtype.itemsize * (in_rows + sum(s.shape.numel() for s in self._others))


@dataclass
class _Unpacking:
    """The handle of a packed sum, which puts each part back where it was taken from."""

    summing: Handle
    sums: Sequence[torch.Tensor]
    tables: list[torch.Tensor]
    rows: list[torch.Tensor]
    others: list[torch.Tensor]
    shard: torch.Tensor
    shard_in_whole: torch.Tensor

    @torch.no_grad()
    def wait(self) -> None:
        self.summing.wait()
        sums = iter(self.sums)
        for table, rows in zip(self.tables, self.rows, strict=True):
            table.index_copy_(0, rows, next(sums).view(len(rows), table.shape[1]))
        for values in self.others:
            values.copy_(next(sums))
        if self.shard.data_ptr() != self.shard_in_whole.data_ptr():
            self.shard.copy_(self.shard_in_whole)


def _numbers_of(is_used: torch.Tensor, length: int) -> torch.Tensor:
    """Those of the used rows, padded with the number of a row that the table does not have."""
    numbers = is_used.nonzero()[:, 0]
    padded = torch.full((length,), len(is_used), dtype=_INDEX, device=is_used.device)
    padded[: len(numbers)].copy_(numbers)
    return padded


def _union(numbers: torch.Tensor, row_count: int) -> torch.Tensor:
    """Each of the numbers once, in order, without the padding."""
    is_listed = torch.zeros(row_count + 1, dtype=torch.bool, device=numbers.device)
    is_listed.index_fill_(0, numbers.flatten().long(), True)
    return is_listed[:row_count].nonzero()[:, 0]
