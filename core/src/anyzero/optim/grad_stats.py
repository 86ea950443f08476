"""What the ranks must know in common before a step, shared in one small all-reduce."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, chain, pairwise

import torch

from anyzero.hal.ops import NormOp
from anyzero.hal.ops.checks import FLOATS
from anyzero.mesh.shard_group import ShardGroup
from anyzero.optim._torch_private import norm_of_each
from anyzero.optim.outcome import Outcome, PendingOutcome
from anyzero.optim.shards import FlatShard
from anyzero.zero.reduce.gradient import FlatGradient
from anyzero.zero.transport import Transport


class GradStats:
    """The norm of the whole model's gradient, over every axis, and what follows from it.

    Its tensors are on the device, so a step can be launched before the host has seen them.
    """

    def __init__(
        self,
        shards: Sequence[FlatShard],
        norm_op: NormOp,
        transport: Transport,
        max_norm: float,
        loss_scale: float,
        is_read_late: bool,
        votes: Sequence[int] = (),
        unreduced: torch.Tensor | None = None,
    ) -> None:
        """If it `is_read_late`, the gradients may be gone by then, so each one's norm comes too.

        `unreduced` is the sum of squares, over all ranks, of those that the rule is to reduce.
        """
        self._has_unreduced = unreduced is not None
        self._shards, self._norm_op, self._transport = shards, norm_op, transport
        mesh, fingerprints = transport.mesh, _take_fingerprints(shards, max_norm, transport)
        used = [i in shard.gradient.used for shard in shards for i in range(len(shard.params))]
        # Ranks that have duplicates of a gradient each measure it, in a slot of their own.
        duplicated = _by_duplicate_axes(shards)
        unique, copies = duplicated.pop((), []), list(map(mesh.shape.size_of, duplicated))
        slots = [0] * sum(copies)
        blanks = [0] * len(used) if is_read_late else []
        rest: list[Sequence[int]] = [slots, fingerprints, used, votes, blanks]
        shared = self._measure(unique, followed_by=list(chain(*rest)))
        parts = shared.split([2, *map(len, rest)])
        totals, duplicates, all_fingerprints, users, all_votes, norms = parts
        if is_read_late:
            self._measure_each(norms)
        rows = duplicates.split(copies) if copies else ()
        for row, (axes, gradients) in zip(rows, duplicated.items(), strict=True):
            own, slot = self._measure(gradients, []), mesh.shape.index_along(axes, mesh.rank)
            row[slot : slot + 1].copy_(own[:1])
            totals[1:].add_(own[1:])
        transport.all_reduce("the norm", shared)

        squares = sum((row[:1] for row in rows), totals[:1])
        if unreduced is not None:
            squares = squares + unreduced
        norm = squares.sqrt() / loss_scale
        diverged = transport.fingerprints.differ(all_fingerprints)
        self.used = users > 0
        """For each parameter, whether any rank had a gradient for it."""
        self.skip = (totals[1:] > 0) | ~norm.isfinite() | diverged
        clip = (max_norm / (norm + 1e-6)).clamp(max=1) if max_norm else torch.ones_like(norm)
        self.scale = clip / loss_scale
        """What the gradients are multiplied by."""

        flags = torch.cat([diverged, self.skip, self.used]).float()
        values, ready = torch.cat([duplicates, norm, flags, all_votes, norms]), None
        if is_read_late:
            on_host = transport.accelerator.pin_memory(torch.empty_like(values, device="cpu"))
            values = on_host.copy_(values, non_blocking=True)
            ready = transport.accelerator.current_stream().record_event()
        self.pending = PendingOutcome(partial(_read, values, copies, len(used), len(votes)), ready)

    def send(self, values: Sequence[float], dtype: torch.dtype) -> torch.Tensor:
        """The values on the device, without waiting for it."""
        accelerator = self._transport.accelerator
        on_host = accelerator.pin_memory(torch.tensor(values, dtype=dtype, device="cpu"))
        # Pageable memory could be freed, and reused, before the device had read it.
        return on_host.to(self._transport.device, non_blocking=accelerator.has_pinned_memory())

    @property
    def outcome(self) -> Outcome:
        """The statistics on the host, which has to wait for the device to get them."""
        return self.pending.settle()

    def find_worst(self) -> int:
        """What `Outcome.worst` would be, from gradients that are still there. Collective."""
        params = [param for shard in self._shards for param in shard.params]
        norms = torch.zeros(len(params), dtype=torch.float32, device=self._transport.device)
        for shard in self._shards:
            if not (shard.gradient.is_reduced or self._has_unreduced):
                continue
            for param in shard.params:
                with param.flat.tiers.putting_off_failure():
                    norms[param.index] = shard.gradient.shard[param.in_shard].float().norm()
        self._transport.all_reduce("the gradients' norms", norms)
        return _worst_of(norms.cpu())

    def _measure_each(self, norms: torch.Tensor) -> None:
        """Write the norm of this rank's part of each gradient, in one call for each dtype."""
        pieces = defaultdict[torch.dtype, dict[int, torch.Tensor]](dict)
        for shard in self._shards:
            if shard.gradient.is_reduced and (own := [p for p in shard.params if not p.is_empty]):
                values = shard.gradient.shard[own[0].in_shard.start :]
                starts = [param.in_shard.start for param in own]
                lengths = [after - before for before, after in pairwise(starts)]
                parts = values.split([*lengths, len(values) - sum(lengths)])  # with their padding
                pieces[values.dtype].update(zip((p.index for p in own), parts, strict=True))
        for by_index in pieces.values():
            measured = torch.stack(norm_of_each(list(by_index.values())))
            norms.index_copy_(0, self.send(list(by_index), torch.int64), measured)

    def _measure(self, gradients: list[FlatGradient], followed_by: list[int]) -> torch.Tensor:
        """A device tensor: the gradients' sum of squares and overflow flag, and then the rest."""
        on_host = {g: totals for g in gradients if (totals := g.totals_on_host()) is not None}
        known = sum(on_host.values(), torch.zeros(2, dtype=torch.float32, device="cpu"))
        result = self.send([*known.tolist(), *followed_by], torch.float32)
        totals = result[:2]
        for gradient in gradients:
            if gradient not in on_host:
                values = gradient.values_for_norm()
                self._norm_op(values if values.dtype in FLOATS else values.float(), totals)
        return result


def _take_fingerprints(
    shards: Sequence[FlatShard], max_norm: float, transport: Transport
) -> list[int]:
    histories = defaultdict[ShardGroup, list[object]](list)
    for shard in shards:
        histories[shard.gradient.flat.group].append(shard.gradient.history)
    for group, of_group in histories.items():
        transport.fingerprints.note(str(of_group), group.copies)
    transport.fingerprints.note(f"clip to {max_norm}", transport.mesh.everyone)
    return transport.fingerprints.take()


def _by_duplicate_axes(shards: Sequence[FlatShard]) -> dict[tuple[str, ...], list[FlatGradient]]:
    """The gradients that have been reduced. The keys are the same on every rank."""
    found: dict[tuple[str, ...], list[FlatGradient]] = {}
    for shard in shards:
        gradients = found.setdefault(shard.gradient.flat.group.duplicate_axes, [])
        if shard.gradient.is_reduced:
            gradients.append(shard.gradient)
    return found


def _read(values: torch.Tensor, copies: list[int], parameters: int, votes: int) -> Outcome:
    numbers, slots = values.tolist(), sum(copies)
    end = slots + 3 + parameters
    norm, diverged, skipped, *used = numbers[slots:end]
    rows = (numbers[start:stop] for start, stop in pairwise(accumulate(copies, initial=0)))
    spread = max(((max(row) - min(row)) / (max(row) or 1) for row in rows), default=0.0)
    sums, norms = tuple(map(round, numbers[end : end + votes])), values[end + votes :]
    worst = _worst_of(norms) if skipped and len(norms) else None
    return Outcome(norm, bool(skipped), list(map(bool, used)), bool(diverged), spread, worst, sums)


def _worst_of(norms: torch.Tensor) -> int:
    """One that is not finite, or else the largest."""
    return int(norms.nan_to_num(torch.inf).argmax())
