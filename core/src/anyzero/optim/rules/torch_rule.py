"""Run the caller's own optimizer on views of the shards."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.optim import Optimizer

from anyzero.optim.grad_stats import GradStats
from anyzero.optim.kinds import start_state
from anyzero.optim.probe.trials import samples, small_shape, try_out
from anyzero.optim.rules.base import Rule
from anyzero.optim.shards import Piece, Shard, standing_in
from anyzero.zero.offload.store import Store
from anyzero.zero.params.flat import Flat
from anyzero.zero.params.local_slice import LocalSlice


class TorchRule(Rule):
    """The optimizer keeps each piece's state under a view of its master weights."""

    def __init__(self, optimizer: Optimizer, shards: Sequence[Shard]) -> None:
        super().__init__(optimizer, shards)
        self._masters = [_stand_in(piece) for shard in shards for piece in shard.pieces]
        self._views = {shard.gradient.flat: self._masters[shard.indices] for shard in shards}
        self._examples: dict[tuple[int, int, torch.dtype], dict[str, Any]] = {}
        self._counts: dict[torch.Tensor, int] | None = None

    def step(self, verdict: GradStats) -> None:
        if not verdict.outcome.applied:
            return
        self._counts, used = None, []
        reduced = [shard for shard in self._shards if shard.gradient.is_reduced]
        for shard in reduced:
            gradient = shard.gradient.shard[:].to(shard.gradient.flat.master[:])
            gradient.mul_(verdict.scale.to(gradient.device))
            for piece in shard.pieces:
                if verdict.outcome.used[piece.index]:
                    master = self._masters[piece.index]
                    master.grad = gradient[piece.in_shard].view(master.shape)
                    used.append(piece)
        try:
            self._update(used)
        finally:
            for master in self._masters:
                master.grad = None
        for shard in reduced:
            shard.gradient.flat.round_master()

    def views_of_master(self, flat: Flat) -> list[torch.Tensor]:
        return self._views.get(flat, [])

    def _update(self, pieces: list[Piece]) -> None:
        """`pieces` are of the same parameters on every rank, and their masters have gradients."""
        self._step_on([piece for piece in pieces if not piece.is_empty])

    def _step_on(self, pieces: list[Piece], **options: Any) -> None:
        groups: list[list[torch.Tensor]] = [[] for _ in self._optimizer.param_groups]
        for piece in pieces:
            master = self._masters[piece.index]
            groups[piece.group].append(master)
            start_state(self._optimizer, master)
        with standing_in(self._optimizer, groups):
            self._optimizer.step(**options)

    def keys_of(self, piece: Piece) -> dict[str, bool]:
        shape = small_shape(len(piece.segment.shape))
        return {k: getattr(v, "shape", None) == shape for k, v in self._example(piece).items()}

    def state_of(self, piece: Piece) -> dict[str, Any]:
        master = self._masters[piece.index]
        state = {} if piece.is_empty else self._optimizer.state.get(master, {})
        state = {
            key: piece.holding(value) if self.is_shaped(piece, key, value, master.shape) else value
            for key, value in state.items()
            if value is not None
        }
        if isinstance(state.get("step"), torch.Tensor):
            state["step"] = self._step_counts()[master]
        return state

    def replace_state(
        self, piece: Piece, shaped: Mapping[str, torch.dtype], plain: Mapping[str, Any]
    ) -> dict[str, LocalSlice]:
        master, example = self._masters[piece.index], self._example(piece)
        state: dict[str, Any] = {
            key: torch.zeros_like(master, dtype=getattr(example.get(key), "dtype", dtype))
            for key, dtype in shaped.items()
        }
        holdings = {key: piece.holding(values) for key, values in state.items()}
        state |= {key: _like(example.get(key), value) for key, value in plain.items()}
        self._optimizer.state[master], self._counts = state, None
        return holdings

    def state_tensors(self) -> list[Store]:
        values = (v for m in self._masters for v in self._optimizer.state.get(m, {}).values())
        return [value for value in values if isinstance(value, torch.Tensor)]

    def _step_counts(self) -> dict[torch.Tensor, int]:
        """Counts may be on the device, so all are read in one wait."""
        if self._counts is None:
            steps = {m: self._optimizer.state.get(m, {}).get("step") for m in self._masters}
            found = {m: step for m, step in steps.items() if isinstance(step, torch.Tensor)}
            device = next(iter(found.values())).device
            counts = torch.stack([step.to(device).view(()) for step in found.values()]).tolist()
            self._counts = dict(zip(found, map(int, counts), strict=True))
        return self._counts

    def _example(self, piece: Piece) -> dict[str, Any]:
        """The state of a small tensor like the parameter. It is empty if a twin cannot step."""
        master, dimensions = self._masters[piece.index], len(piece.segment.shape)
        key = piece.group, dimensions, master.dtype
        if key not in self._examples:
            self._examples[key] = {}
            given = samples(small_shape(dimensions), master.device).to(master.dtype)[:2]
            with suppress(Exception):
                _, state = try_out(self._optimizer, self._optimizer.param_groups[key[0]], given)
                self._examples[key] = {k: v for k, v in state.items() if v is not None}
        return self._examples[key]


def _stand_in(piece: Piece) -> torch.Tensor:
    master = piece.flat.master[piece.in_shard]
    master = master.view(piece.segment.shape) if piece.is_whole else master
    vars(master).update(vars(piece.parameter))  # some optimizers read marks on the parameters
    return master


def _like(example: Any, value: Any) -> Any:
    """Optimizers are particular about the type and the device of their counts and scalars."""
    if isinstance(example, torch.Tensor):
        return torch.as_tensor(value).to(example.device, example.dtype, copy=True)
    return value
