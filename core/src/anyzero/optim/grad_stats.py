"""What the ranks must know in common before a step, shared in one small all-reduce."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from anyzero.hal.ops import NormOp
from anyzero.hal.ops.checks import FLOATS
from anyzero.optim.shards import FlatShard
from anyzero.zero.reduce.gradient import FlatGradient
from anyzero.zero.transport import Transport


@dataclass(frozen=True)
class Outcome:
    """A step's statistics, once the host has read them."""

    norm: float
    skipped: bool
    used: list[bool]
    diverged: bool
    duplicates_spread: float
    """How much the ranks along `tp` differ in the gradients that they should have alike."""

    @property
    def applied(self) -> bool:
        return not self.skipped and any(self.used)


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
    ) -> None:
        self._shards, self._norm_op, self._transport = shards, norm_op, transport
        mesh = transport.mesh
        histories = [shard.gradient.history for shard in shards]
        fingerprints = [0] * mesh.size
        fingerprints[mesh.rank] = transport.take_fingerprint([max_norm, *histories])
        used = [i in shard.gradient.used for shard in shards for i in range(len(shard.params))]
        gradients = [shard.gradient for shard in shards if shard.gradient.is_reduced]
        # Every rank along `tp` has the duplicated gradients. Each measures them in its own slot.
        slots = [0] * mesh.shape.size_of(["tp"])
        duplicated = [gradient for gradient in gradients if gradient.flat.group.has_duplicates]
        unique = [gradient for gradient in gradients if not gradient.flat.group.has_duplicates]
        shared = self._measure(unique, followed_by=[*slots, *fingerprints, *used])
        parts = shared.split([2, len(slots), mesh.size, len(used)])
        totals, self._duplicates, all_fingerprints, users = parts
        if duplicated:
            own, slot = self._measure(duplicated, []), mesh.shape.index_along(["tp"], mesh.rank)
            self._duplicates[slot : slot + 1].copy_(own[:1])
            totals[1:].add_(own[1:])
        transport.all_reduce("the norm", shared)

        squares = totals[:1] if len(slots) == 1 else totals[:1] + self._duplicates[:1]
        self._norm = squares.sqrt() / loss_scale
        self._diverged = (all_fingerprints != all_fingerprints[0]).any(0, keepdim=True)
        self.used = users > 0
        """For each parameter, whether any rank had a gradient for it."""
        self.skip = (totals[1:] > 0) | ~self._norm.isfinite() | self._diverged
        clip = (
            (max_norm / (self._norm + 1e-6)).clamp(max=1)
            if max_norm
            else torch.ones_like(self._norm)
        )
        self.scale = clip / loss_scale
        """What the gradients are multiplied by."""

    def send(self, values: Sequence[float], dtype: torch.dtype) -> torch.Tensor:
        """The values on the device, without waiting for it."""
        pinned = self._transport.accelerator.pin_memory(
            torch.tensor(values, dtype=dtype, device="cpu")
        )
        return pinned.to(self._transport.device, non_blocking=True)

    @cached_property
    def outcome(self) -> Outcome:
        """The statistics on the host. Reading them is the step's one wait for the device."""
        flags = torch.cat([self._diverged, self.skip, self.used]).float()
        values, count = (
            torch.cat([self._duplicates, self._norm, flags]).tolist(),
            len(self._duplicates),
        )
        duplicates, (norm, diverged, skipped, *used) = values[:count], values[count:]
        spread = (max(duplicates) - min(duplicates)) / (max(duplicates) or 1)
        return Outcome(norm, bool(skipped), list(map(bool, used)), bool(diverged), spread)

    def worst_parameter(self) -> str:
        """The name of one whose gradient is not finite, or else is the largest. Collective."""
        params = [param for shard in self._shards for param in shard.params]
        norms = torch.zeros(len(params), dtype=torch.float32, device=self._transport.device)
        for shard in self._shards:
            if not shard.gradient.is_reduced:
                continue
            for param in shard.params:
                with param.flat.tiers.putting_off_failure():
                    norms[param.index] = shard.gradient.shard[param.in_shard].float().norm()
        self._transport.all_reduce("the gradients' norms", norms)
        return params[int(norms.cpu().nan_to_num(torch.inf).argmax())].segment.name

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
