"""Run the caller's own optimizer on views of the shards."""

from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from anyzero.optim.shards import Piece, Shard, standing_in
from anyzero.optim.verdict import Verdict


class TorchRule:
    def __init__(self, optimizer: Optimizer, shards: Sequence[Shard]) -> None:
        self._optimizer, self._shards = optimizer, shards
        self._masters = [[self._adopt(shard, piece) for piece in shard.pieces] for shard in shards]

    def _adopt(self, shard: Shard, piece: Piece) -> torch.Tensor:
        """A view of the piece's master weights, to which any state of its parameter moves."""
        flat = shard.gradient.flat
        master = flat.master[piece.in_shard]
        master = master.view(piece.segment.shape) if flat.owns_all else master
        for key, value in self._optimizer.state.pop(piece.parameter, {}).items():
            if key != "step" and (cut := piece.cut(value)) is not value:
                value = cut.to(master, copy=True).view(master.shape)
            self._optimizer.state[master][key] = value
        return master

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
