"""What the ranks must know in common before a step, shared in one small all-reduce."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from anyzero.hal.ops import NormOp
from anyzero.hal.ops.checks import FLOATS
from anyzero.optim.shards import Shard
from anyzero.zero.transport import Transport


@dataclass(frozen=True)
class Outcome:
    norm: float
    skipped: bool
    used: list[bool]
    diverged: bool

    @property
    def applied(self) -> bool:
        return not self.skipped and any(self.used)


class GradStats:
    """Its tensors are on the device, so a step can be launched before the host has seen them."""

    def __init__(
        self,
        shards: Sequence[Shard],
        norm_op: NormOp,
        transport: Transport,
        max_norm: float,
        loss_scale: float,
    ) -> None:
        fingerprints = [0] * transport.ranks
        fingerprints[transport.rank] = transport.take_fingerprint(
            [s.gradient.history for s in shards]
        )
        used = [i in shard.gradient.used for shard in shards for i in range(len(shard.pieces))]
        self._shards, self._transport = shards, transport
        gradients = [shard.gradient for shard in shards if shard.gradient.is_reduced]
        on_host = {g: totals for g in gradients if (totals := g.totals_on_host()) is not None}
        away = sum(on_host.values(), torch.zeros(2, dtype=torch.float32, device="cpu")).tolist()
        shared = self.send([*away, *fingerprints, *used], torch.float32)
        totals, all_fingerprints, users = shared.split([2, transport.ranks, len(used)])
        for gradient in gradients:
            if gradient not in on_host:
                values = gradient.own_part()
                norm_op(values if values.dtype in FLOATS else values.float(), totals)
        transport.reduce("the norm", shared, shared).wait()

        self._norm = totals[:1].sqrt() / loss_scale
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
        """Reading it is the step's one wait for the device."""
        flags = torch.cat([self._diverged, self.skip, self.used]).float()
        norm, diverged, skipped, *used = torch.cat([self._norm, flags]).tolist()
        return Outcome(norm, bool(skipped), list(map(bool, used)), bool(diverged))

    def worst_parameter(self) -> str:
        """The name of one whose gradient is not finite, or else is the largest. Collective."""
        pieces = [piece for shard in self._shards for piece in shard.pieces]
        norms = torch.zeros(len(pieces), dtype=torch.float32, device=self._transport.device)
        for shard in self._shards:
            for piece in shard.pieces if shard.gradient.is_reduced else ():
                with piece.flat.tiers.putting_off_failure():
                    norms[piece.index] = shard.gradient.shard[piece.in_shard].float().norm()
        self._transport.reduce("the gradients' norms", norms, norms).wait()
        return pieces[int(norms.cpu().nan_to_num(torch.inf).argmax())].segment.name
