"""An element-wise optimizer as one fused op for each shard."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from anyzero.hal.ops import SegmentTable, StepControl, StepOp
from anyzero.optim.grad_stats import GradStats
from anyzero.optim.kinds import initial_value
from anyzero.optim.rules.base import Rule
from anyzero.optim.rules.chunks import ShardState, chunks_on_host
from anyzero.optim.rules.formulas import Formula
from anyzero.optim.rules.kernels import load_host_op
from anyzero.optim.shards import FlatShard, ParamShard, standing_in
from anyzero.zero.offload.arrays import Array
from anyzero.zero.offload.places import Place
from anyzero.zero.offload.ring import Ring
from anyzero.zero.params.local_slice import LocalSlice


class FusedRule(Rule):
    """The rule for Adam, Lion, Adagrad and SGD: one op clips, updates and rounds each shard."""

    def __init__(
        self, optimizer: Optimizer, shards: Sequence[FlatShard], formula: Formula, op: StepOp[Any]
    ) -> None:
        super().__init__(optimizer, shards)
        self._formula, self._op = formula, op
        self._states = {shard.gradient.flat: ShardState(shard) for shard in shards}
        self._tables = {shard.gradient.flat: _table_of(shard) for shard in shards}
        if any(state.is_offloaded for state in self._states.values()):
            self._host_op = load_host_op(formula)
            self._ring = Ring(shards[0].gradient.flat.tiers)
        self._params = [param for shard in shards for param in shard.params]
        self._counts: dict[int, int] = {}
        """The steps taken by each parameter that has state. The host can read them at once."""
        self._read_groups()

    def step(self, stats: GradStats) -> None:
        groups = self._read_groups()
        counts = [self._counts.get(param.index, 0) + 1 for param in self._params]
        steps = stats.send(counts, torch.int32) * stats.used
        self._update([s for s in self._shards if s.gradient.is_reduced], groups, stats, steps)
        if not stats.outcome.applied:
            return
        keeps_state = [self._op.needs_state([group]) for group in groups]
        for param, count, used in zip(self._params, counts, stats.outcome.used, strict=True):
            if used and keeps_state[param.group]:
                self._counts[param.index] = count
        # An empty step, for the hooks and the scheduler that watch the caller's optimizer.
        with standing_in(self._optimizer, [[] for _ in groups]):
            self._optimizer.step()

    def _update(
        self, shards: list[FlatShard], groups: list[Any], stats: GradStats, steps: torch.Tensor
    ) -> None:
        def control(shard: FlatShard, decisions: list[torch.Tensor]) -> StepControl:
            steps, scale, skip = decisions
            segments = self._tables[shard.gradient.flat]
            return StepControl(
                segments=segments, steps=steps[shard.indices], scale=scale, skip=skip
            )

        decisions, away = [steps, stats.scale, stats.skip], {}
        for shard in shards:
            flat = shard.gradient.flat
            if (state := self._states[flat]).is_offloaded:
                away[state] = shard
                continue
            self._op(state.chunk_on_device(), control(shard, decisions), groups)
            if flat.is_offloaded:
                flat.round_master()
        if away and stats.outcome.applied:
            decisions = [tensor.cpu() for tensor in decisions]
            for state, chunk in chunks_on_host(list(away), self._ring):
                self._host_op(chunk, control(away[state], decisions), groups)

    def keys_of(self, param: ParamShard) -> dict[str, bool]:
        return dict.fromkeys(self._op.state_names, True)

    def state_of(self, param: ParamShard) -> dict[str, Any]:
        if param.index not in self._counts:
            return {}
        step = {"step": self._counts[param.index]} if self._formula.has_step else {}
        return {**step, **self._states[param.flat].local_slices(param)}

    def replace_state(
        self, param: ParamShard, shaped: Mapping[str, torch.dtype], plain: Mapping[str, Any]
    ) -> dict[str, LocalSlice]:
        state = self._states[param.flat]
        if self._counts.pop(param.index, None) is not None:
            state.reset(param, initial_value(self._optimizer))
        if not shaped:
            return {}
        self._allocate()
        self._counts[param.index] = int(plain.get("step", 1)) if self._formula.has_step else 1
        return state.local_slices(param)

    def state_tensors(self) -> list[Array]:
        return [tensor for state in self._states.values() for tensor in state.tensors.values()]

    def _read_groups(self) -> list[Any]:
        groups = [self._formula.read(group) for group in self._optimizer.param_groups]
        if self._op.needs_state(groups):  # a schedule may give SGD momentum at any step
            self._allocate()
        return groups

    def _allocate(self) -> None:
        for state in self._states.values():
            state.allocate(self._op.state_names, initial_value(self._optimizer))


def _table_of(shard: FlatShard) -> SegmentTable:
    rows = ((param.in_shard.start, param.in_shard.stop, param.group) for param in shard.params)
    flat = shard.gradient.flat
    on_device = flat.places.optimizer is Place.DEVICE
    return SegmentTable(rows, flat.whole.tensor.device if on_device else "cpu")
