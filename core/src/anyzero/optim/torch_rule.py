"""Run the caller's own optimizer on views of the shards."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from anyzero.optim.shards import Piece, Shard, standing_in
from anyzero.optim.verdict import Verdict


class TorchRule:
    def __init__(self, optimizer: Optimizer, shards: Sequence[Shard]) -> None:
        self._optimizer, self._shards = optimizer, shards
        self._masters = [
            [p.master.view(p.segment.shape if p.flat.owns_all else -1) for p in shard.pieces]
            for shard in shards
        ]
        self._by_index = [master for masters in self._masters for master in masters]

    def keys_of(self, piece: Piece) -> dict[str, bool] | None:
        return None

    def state_of(self, piece: Piece) -> dict[str, Any]:
        master = self._by_index[piece.index]
        return {
            key: piece.holding(value)
            if is_shaped(key, value, master.shape, {})
            else int(value)
            if key == "step"
            else value
            for key, value in self._optimizer.state.get(master, {}).items()
        }

    def replace_state(self, piece: Piece, shaped: Any, plain: Any) -> None:
        master = self._by_index[piece.index]
        self._optimizer.state[master] = {key: torch.zeros_like(master) for key in shaped} | {
            key: torch.tensor(float(value)) if key == "step" else value
            for key, value in plain.items()
        }

    def step(self, verdict: Verdict) -> None:
        if verdict.outcome.skipped:
            return
        stepping: list[list[torch.Tensor]] = [[] for _ in self._optimizer.param_groups]
        reduced = [
            pair
            for pair in zip(self._shards, self._masters, strict=True)
            if pair[0].gradient.is_reduced
        ]
        for shard, masters in reduced:
            gradient = shard.gradient.shard.to(shard.gradient.flat.master.dtype).mul_(verdict.scale)
            used = verdict.outcome.used[shard.indices]
            for piece, master, is_used in zip(shard.pieces, masters, used, strict=True):
                if is_used and master.numel():
                    master.grad = gradient[piece.in_shard].view(master.shape)
                    stepping[piece.group].append(master)
        with standing_in(self._optimizer, stepping):
            self._optimizer.step()
        for shard, masters in reduced:
            for master in masters:
                master.grad = None
            flat = shard.gradient.flat
            if flat.master is not flat.shard:
                flat.shard.copy_(flat.master)

    def state_tensors(self) -> list[torch.Tensor]:
        values = (value for state in self._optimizer.state.values() for value in state.values())
        return [value for value in values if isinstance(value, torch.Tensor)]


def is_shaped(key: str, value: Any, shape: torch.Size, known: dict[str, bool]) -> bool:
    return (
        isinstance(value, torch.Tensor) and value.shape == shape and known.get(key, key != "step")
    )
