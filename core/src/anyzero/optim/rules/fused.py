"""An element-wise optimizer as one fused op for each shard."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.optim import Optimizer

from anyzero._torch_private import is_viewed
from anyzero.hal.ops import Chunk, SegmentTable, StepControl, StepOp
from anyzero.optim._torch_private import step_hooks
from anyzero.optim.classes.base import PlainOptimizer
from anyzero.optim.grad_stats import GradStats
from anyzero.optim.kinds import initial_value
from anyzero.optim.outcome import Outcome, PendingOutcome
from anyzero.optim.rules.base import Rule
from anyzero.optim.rules.chunks import ShardState, chunks_on_host
from anyzero.optim.rules.formulas import Formula
from anyzero.optim.rules.kernels import load_host_op
from anyzero.optim.rules.narrow import NarrowStep, is_narrow
from anyzero.optim.shards import FlatShard, ParamShard, standing_in
from anyzero.zero.offload.arrays import Array
from anyzero.zero.offload.places import Place
from anyzero.zero.offload.ring import Ring
from anyzero.zero.params.local_slice import LocalSlice
from anyzero.zero.updates.weights import WeightUpdates

_Update = Callable[[Chunk], None]
"""One step's update of any chunk of one shard."""


class FusedRule(Rule):
    """The rule for Adam, Lion, Adagrad and SGD: one op clips, updates and rounds each shard."""

    def __init__(
        self,
        optimizer: Optimizer,
        shards: Sequence[FlatShard],
        formula: Formula,
        op: StepOp[Any],
        updates: WeightUpdates,
    ) -> None:
        super().__init__(optimizer, shards)
        self._formula, self._op, self._updates = formula, op, updates
        self._states = {shard.gradient.flat: ShardState(shard) for shard in shards}
        self._tables = {shard.gradient.flat: _table_of(shard) for shard in shards}
        self._narrow = {s.gradient.flat: NarrowStep(s) for s in shards if is_narrow(s)}
        self.needs_outcome = any(state.is_offloaded for state in self._states.values())
        if self.needs_outcome:
            self._host_op = load_host_op(formula)
            self._ring = Ring(shards[0].gradient.flat.tiers, has_own_stream=updates.runs_on)
        self._counts: dict[int, int] = {}
        """The steps taken by each parameter that has state. The host can read them at once."""
        self._count_tensors: dict[int, torch.Tensor] = {}
        """The counts that a script has been given, and may write to."""
        self._dropped = defaultdict[int, set[str]](set)
        """The keys that a script has deleted. They start again at the parameter's next step."""
        self._pending: PendingOutcome | None = None
        self._read_groups()

    def step(self, stats: GradStats) -> None:
        if self._pending:
            self._pending.settle()
        groups = self._read_groups()
        self._counts.update({index: int(count) for index, count in self._count_tensors.items()})
        self._forget_unheld_counts()
        counts = [self._counts.get(param.index, 0) + 1 for param in self._params]
        steps = stats.send(counts, torch.int32) * stats.used
        self._update([s for s in self._shards if s.gradient.is_reduced], groups, stats, steps)
        keeps_state = [self._op.needs_state([group]) for group in groups]
        self._pending = pending = stats.pending
        pending.then(partial(self._count, counts, keeps_state))
        is_seen = self._count_tensors or _is_step_watched(self._optimizer)
        if (is_seen or pending.is_settled) and not stats.outcome.applied:
            return
        # An empty step, for the hooks and the scheduler that watch the caller's optimizer.
        with standing_in(self._optimizer, [[] for _ in groups]):
            self._optimizer.step()

    def _count(self, counts: list[int], keeps_state: list[bool], outcome: Outcome) -> None:
        if not outcome.applied:
            return
        for param, count, used in zip(self._params, counts, outcome.used, strict=True):
            if used and keeps_state[param.group]:
                self._counts[param.index] = count
                self._dropped.pop(param.index, None)
        for index, tensor in self._count_tensors.items():
            tensor.fill_(self._counts[index])

    def _forget_unheld_counts(self) -> None:
        """Only a count that the script still has makes a step wait, to keep that up to date."""
        if self._count_tensors:
            viewed = {i: count for i, count in self._count_tensors.items() if is_viewed(count)}
            held = WeakValueDictionary(self._count_tensors)
            self._count_tensors = viewed
            self._count_tensors.update(held)

    def _finish_step(self, param: ParamShard) -> None:
        """Before a parameter's state is used, the last step must be done with it."""
        if self._pending:
            self._pending.settle()
        param.flat.update.wait()

    def _update(
        self, shards: list[FlatShard], groups: list[Any], stats: GradStats, steps: torch.Tensor
    ) -> None:
        def bind(op: StepOp[Any], shard: FlatShard, decisions: list[torch.Tensor]) -> _Update:
            flat, (steps, scale, skip) = shard.gradient.flat, decisions
            control = StepControl(
                segments=self._tables[flat], steps=steps[shard.indices], scale=scale, skip=skip
            )
            if narrow := self._narrow.get(flat):
                return narrow.bind(op, control, groups, self.applied_steps)
            return lambda chunk: op(chunk, control, groups)

        decisions, away = [steps, stats.scale, stats.skip], {}
        for shard in shards:
            flat = shard.gradient.flat
            if (state := self._states[flat]).is_offloaded:
                away[state] = shard
                continue
            bind(self._op, shard, decisions)(state.chunk_on_device())
            if flat.is_offloaded:
                flat.round_master()
        if not (away and stats.outcome.applied):
            return
        decisions = [tensor.cpu() for tensor in decisions]
        updates = {state: bind(self._host_op, shard, decisions) for state, shard in away.items()}
        on_host = partial(self._update_on_host, stats.outcome.used)
        if not self._updates.runs_on:
            on_host(updates)
            return
        for flat in self._updates.flats:
            if (state := self._states[flat]) in updates:
                self._updates.start(flat, partial(on_host, {state: updates[state]}))

    def _update_on_host(self, used: list[bool], updates: dict[ShardState, _Update]) -> None:
        for state, chunk in chunks_on_host(list(updates), self._ring, used):
            updates[state](chunk)

    def keys_of(self, param: ParamShard) -> dict[str, bool]:
        step = {"step": False} if self._formula.has_step else {}
        return step | dict.fromkeys(self._op.state_names, True)

    def state_of(self, param: ParamShard) -> dict[str, Any]:
        self._finish_step(param)
        if param.index not in self._counts:
            return {}
        count = int(self._count_tensors.get(param.index, self._counts[param.index]))
        step = {"step": count} if self._formula.has_step else {}
        return {**step, **self._states[param.flat].local_slices(param)}

    def replace_state(
        self, param: ParamShard, shaped: Mapping[str, torch.dtype], plain: Mapping[str, Any]
    ) -> dict[str, LocalSlice]:
        self._finish_step(param)
        state = self._states[param.flat]
        self._count_tensors.pop(param.index, None)
        self._dropped.pop(param.index, None)
        # In records, old values would set the scale of the new ones that share their block.
        stale = [key for key in self._op.state_names if key not in shaped or state.has_records]
        if self._counts.pop(param.index, None) is not None and stale:
            state.reset(param, initial_value(self._optimizer), stale)
        if not shaped:
            return {}
        if not state.tensors:
            self._allocate()
        self._counts[param.index] = int(plain.get("step", 1)) if self._formula.has_step else 1
        return state.local_slices(param)

    @torch.inference_mode(False)
    def entries(self, param: ParamShard) -> dict[str, Any]:
        state = self.state_of(param)
        if "step" in state and not isinstance(self._optimizer, PlainOptimizer):  # torch's is one
            count = torch.tensor(float(state["step"]), dtype=torch.float64, device="cpu")
            state["step"] = self._count_tensors.setdefault(param.index, count)
        return {k: v for k, v in state.items() if k not in self._dropped.get(param.index, ())}

    def set_entry(self, param: ParamShard, key: str, value: Any) -> None:
        self._finish_step(param)
        if value is None:
            self.drop_entry(param, key)
            return
        if param.index not in self._counts:
            self._allocate()
            self._counts[param.index] = 0 if self._formula.has_step else 1
            self._dropped[param.index] = set(self.keys_of(param))
        self._dropped[param.index].discard(key)
        if key == "step":
            self._count_tensors.pop(param.index, None)
            self._counts[param.index] = int(value)
        else:
            whole = torch.as_tensor(value).expand(param.segment.shape)
            self._states[param.flat].local_slices(param)[key].write_share_of(whole)

    def drop_entry(self, param: ParamShard, key: str) -> None:
        self._finish_step(param)
        if param.index not in self._counts:
            return
        if key == "step":
            self.set_entry(param, key, 0)
        else:
            self._states[param.flat].reset(param, initial_value(self._optimizer), [key])
        self._dropped[param.index].add(key)
        if self._dropped[param.index] == self.keys_of(param).keys():
            self.replace_state(param, {}, {})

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


def _is_step_watched(optimizer: Optimizer) -> bool:
    """Whether any code of the script's would run in the optimizer's step."""
    hooks = (getattr(hook, "__module__", None) or "" for hook in step_hooks(optimizer))
    if not all(module.startswith("anyzero.") for module in hooks):
        return True
    if (step := vars(optimizer).get("step")) is None:
        return False
    # A scheduler wraps it, only to note that it has been called.
    return getattr(step, "__globals__", None) is not vars(torch.optim.lr_scheduler)


def _table_of(shard: FlatShard) -> SegmentTable:
    rows = ((param.in_shard.start, param.in_shard.stop, param.group) for param in shard.params)
    flat = shard.gradient.flat
    on_device = flat.places.optimizer is Place.DEVICE
    return SegmentTable(rows, flat.whole.tensor.device if on_device else "cpu")
