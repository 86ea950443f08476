"""Adam and AdamW as one fused op for each shard."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from anyzero.ops import AdamGroup, AdamOp, Chunk, SegmentTable, StepControl
from anyzero.ops.checks import FLOATS
from anyzero.optim.shards import Piece, Shard, standing_in
from anyzero.optim.verdict import Verdict


def suits_fused_adam(group: dict[str, Any]) -> bool:
    is_plain = not group["amsgrad"] and not group["maximize"]
    return is_plain and all(p.dtype in FLOATS for p in group["params"] if p.requires_grad)


class FusedAdam:
    @staticmethod
    def can_replace(optimizer: Optimizer, shards: Sequence[Shard]) -> bool:
        return (
            bool(shards)
            and type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
            and all(map(suits_fused_adam, optimizer.param_groups))
        )

    def __init__(self, optimizer: Optimizer, shards: Sequence[Shard], op: AdamOp) -> None:
        self._optimizer, self._shards, self._op = optimizer, shards, op
        self._moments, self._tables = {}, []
        for shard in shards:
            master = shard.gradient.flat.master
            rows = ((p.in_shard.start, p.in_shard.stop, p.group) for p in shard.pieces)
            self._moments[shard.gradient.flat] = torch.zeros_like(master), torch.zeros_like(master)
            self._tables.append(SegmentTable(rows, master.device))
        self._counts = [0] * shards[-1].indices.stop

    def keys_of(self, piece: Piece) -> dict[str, bool]:
        return {"step": False, "exp_avg": True, "exp_avg_sq": True}

    def state_of(self, piece: Piece) -> dict[str, Any]:
        if not (count := self._counts[piece.index]):
            return {}
        moments = zip(("exp_avg", "exp_avg_sq"), self._moments[piece.flat], strict=True)
        return {"step": count} | {k: piece.holding(m[piece.in_shard]) for k, m in moments}

    def replace_state(self, piece: Piece, shaped: Any, plain: Any) -> None:
        self._counts[piece.index] = int(plain.get("step", bool(shaped)))
        for moment in self._moments[piece.flat]:
            moment[piece.in_shard].zero_()

    def step(self, verdict: Verdict) -> None:
        groups = [self._settings(group) for group in self._optimizer.param_groups]
        steps = (verdict.send(self._counts, torch.int32) + 1) * verdict.used
        for shard, table in zip(self._shards, self._tables, strict=True):
            gradient, flat = shard.gradient, shard.gradient.flat
            moments = self._moments[flat]
            if gradient.is_reduced:
                weights = None if flat.master is flat.shard else flat.shard
                self._op(
                    Chunk(
                        master=flat.master, gradient=gradient.shard, state=moments, weights=weights
                    ),
                    StepControl(
                        segments=table,
                        steps=steps[shard.indices],
                        scale=verdict.scale,
                        skip=verdict.skip,
                    ),
                    groups,
                )
        if not verdict.outcome.skipped:
            self._counts = [n + u for n, u in zip(self._counts, verdict.outcome.used, strict=True)]
            # An empty step, for the hooks and the scheduler that watch the caller's optimizer.
            with standing_in(self._optimizer, [[] for _ in groups]):
                self._optimizer.step()

    def state_tensors(self) -> list[torch.Tensor]:
        return [moment for moments in self._moments.values() for moment in moments]

    def _settings(self, group: dict[str, Any]) -> AdamGroup:
        return AdamGroup(
            lr=float(group["lr"]),
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            eps=float(group["eps"]),
            weight_decay=float(group["weight_decay"]),
            decoupled=group.get(
                "decoupled_weight_decay", type(self._optimizer) is torch.optim.AdamW
            ),
            bias_correction=group.get("bias_correction", True),
        )
