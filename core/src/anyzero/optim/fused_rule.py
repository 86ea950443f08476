"""An element-wise optimizer as one fused op for each shard."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from anyzero.ops import SegmentTable, StepControl, StepOp
from anyzero.optim.chunks import ShardState
from anyzero.optim.formulas import Formula
from anyzero.optim.kinds import initial_value
from anyzero.optim.rule import Rule
from anyzero.optim.shards import Piece, Shard, standing_in
from anyzero.optim.verdict import Verdict
from anyzero.zero.holding import Holding


class FusedRule(Rule):
    def __init__(
        self, optimizer: Optimizer, shards: Sequence[Shard], formula: Formula, op: StepOp[Any]
    ) -> None:
        super().__init__(optimizer, shards)
        self._formula, self._op = formula, op
        self._states = {shard.gradient.flat: ShardState(shard) for shard in shards}
        self._tables = [_table_of(shard) for shard in shards]
        self._pieces = [piece for shard in shards for piece in shard.pieces]
        self._counts: dict[int, int] = {}
        """The steps taken by each piece that has state. On the host, they can be read at once."""
        self._read_groups()

    def step(self, verdict: Verdict) -> None:
        groups = self._read_groups()
        counts = [self._counts.get(piece.index, 0) + 1 for piece in self._pieces]
        steps = verdict.send(counts, torch.int32) * verdict.used
        for shard, table in zip(self._shards, self._tables, strict=True):
            if shard.gradient.is_reduced:
                control = StepControl(
                    segments=table,
                    steps=steps[shard.indices],
                    scale=verdict.scale,
                    skip=verdict.skip,
                )
                for chunk in self._states[shard.gradient.flat].chunks():
                    self._op(chunk, control, groups)
        if not verdict.outcome.applied:
            return
        keeps_state = [self._op.needs_state([group]) for group in groups]
        for piece, count, used in zip(self._pieces, counts, verdict.outcome.used, strict=True):
            if used and keeps_state[piece.group]:
                self._counts[piece.index] = count
        # An empty step, for the hooks and the scheduler that watch the caller's optimizer.
        with standing_in(self._optimizer, [[] for _ in groups]):
            self._optimizer.step()

    def keys_of(self, piece: Piece) -> dict[str, bool]:
        return dict.fromkeys(self._op.state_names, True)

    def state_of(self, piece: Piece) -> dict[str, Any]:
        if piece.index not in self._counts:
            return {}
        step = {"step": self._counts[piece.index]} if self._formula.has_step else {}
        return {**step, **self._states[piece.flat].holdings(piece)}

    def replace_state(
        self, piece: Piece, shaped: Mapping[str, torch.dtype], plain: Mapping[str, Any]
    ) -> dict[str, Holding]:
        state = self._states[piece.flat]
        if self._counts.pop(piece.index, None) is not None:
            state.reset(piece, initial_value(self._optimizer))
        if not shaped:
            return {}
        self._allocate()
        self._counts[piece.index] = int(plain.get("step", 1)) if self._formula.has_step else 1
        return state.holdings(piece)

    def state_tensors(self) -> list[torch.Tensor]:
        return [tensor for state in self._states.values() for tensor in state.tensors.values()]

    def _read_groups(self) -> list[Any]:
        groups = [self._formula.read(group) for group in self._optimizer.param_groups]
        if self._op.needs_state(groups):  # a schedule may give SGD momentum at any step
            self._allocate()
        return groups

    def _allocate(self) -> None:
        for state in self._states.values():
            state.allocate(self._op.state_names, initial_value(self._optimizer))


def _table_of(shard: Shard) -> SegmentTable:
    rows = ((piece.in_shard.start, piece.in_shard.stop, piece.group) for piece in shard.pieces)
    return SegmentTable(rows, shard.gradient.flat.master.device)
