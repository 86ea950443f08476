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
from anyzero.optim.shards import FlatShard, ParamShard, standing_in
from anyzero.zero.offload.arrays import Array
from anyzero.zero.params.flat import Flat
from anyzero.zero.params.local_slice import LocalSlice


class TorchRule(Rule):
    """The rule for an optimizer with no fused op, whose own `step` is run.

    The optimizer keeps each parameter's state under a view of its shard of the master weights.
    """

    def __init__(self, optimizer: Optimizer, shards: Sequence[FlatShard]) -> None:
        super().__init__(optimizer, shards)
        self._masters = [_stand_in(param) for shard in shards for param in shard.params]
        self._views = {shard.gradient.flat: self._masters[shard.indices] for shard in shards}
        self._examples: dict[tuple[int, int, torch.dtype], dict[str, Any]] = {}
        self._counts: dict[torch.Tensor, int] | None = None

    def step(self, stats: GradStats) -> None:
        if not stats.outcome.applied:
            return
        self._counts, used = None, []
        reduced = [shard for shard in self._shards if shard.gradient.is_reduced]
        for shard in reduced:
            gradient = shard.gradient.shard[:].to(shard.gradient.flat.master[:])
            gradient.mul_(stats.scale.to(gradient.device))
            for param in shard.params:
                if stats.outcome.used[param.index]:
                    master = self._masters[param.index]
                    master.grad = gradient[param.in_shard].view(master.shape)
                    used.append(param)
        try:
            self._update(used)
        finally:
            for master in self._masters:
                master.grad = None
        for shard in reduced:
            shard.gradient.flat.round_master()

    def views_of_master(self, flat: Flat) -> list[torch.Tensor]:
        return self._views.get(flat, [])

    def _update(self, params: list[ParamShard]) -> None:
        """`params` are of the same parameters on every rank, and their masters have gradients."""
        self._step_on([param for param in params if not param.is_empty])

    def _step_on(self, params: list[ParamShard], **options: Any) -> None:
        groups: list[list[torch.Tensor]] = [[] for _ in self._optimizer.param_groups]
        for param in params:
            master = self._masters[param.index]
            groups[param.group].append(master)
            start_state(self._optimizer, master)
        with standing_in(self._optimizer, groups):
            self._optimizer.step(**options)

    def keys_of(self, param: ParamShard) -> dict[str, bool]:
        shape = small_shape(len(param.segment.shape))
        return {k: getattr(v, "shape", None) == shape for k, v in self._example(param).items()}

    def state_of(self, param: ParamShard) -> dict[str, Any]:
        master = self._masters[param.index]
        state = {} if param.is_empty else self._optimizer.state.get(master, {})
        state = {
            key: param.local_slice(value)
            if self.is_shaped(param, key, value, master.shape)
            else value
            for key, value in state.items()
            if value is not None
        }
        if isinstance(state.get("step"), torch.Tensor):
            state["step"] = self._step_counts()[master]
        return state

    def replace_state(
        self, param: ParamShard, shaped: Mapping[str, torch.dtype], plain: Mapping[str, Any]
    ) -> dict[str, LocalSlice]:
        master, example = self._masters[param.index], self._example(param)
        state: dict[str, Any] = {
            key: torch.zeros_like(master, dtype=getattr(example.get(key), "dtype", dtype))
            for key, dtype in shaped.items()
        }
        local_slices = {key: param.local_slice(values) for key, values in state.items()}
        state |= {key: _like(example.get(key), value) for key, value in plain.items()}
        self._optimizer.state[master], self._counts = state, None
        return local_slices

    def state_tensors(self) -> list[Array]:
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

    def _example(self, param: ParamShard) -> dict[str, Any]:
        """The state of a small tensor like the parameter. It is empty if a twin cannot step."""
        master, dimensions = self._masters[param.index], len(param.segment.shape)
        key = param.group, dimensions, master.dtype
        if key not in self._examples:
            self._examples[key] = {}
            given = samples(small_shape(dimensions), master.device).to(master.dtype)[:2]
            with suppress(Exception):
                _, state = try_out(self._optimizer, self._optimizer.param_groups[key[0]], given)
                self._examples[key] = {k: v for k, v in state.items() if v is not None}
        return self._examples[key]


def _stand_in(param: ParamShard) -> torch.Tensor:
    master = param.flat.master[param.in_shard]
    master = master.view(param.segment.shape) if param.is_whole else master
    vars(master).update(vars(param.parameter))  # some optimizers read marks on the parameters
    return master


def _like(example: Any, value: Any) -> Any:
    """Optimizers are particular about the type and the device of their counts and scalars."""
    if isinstance(example, torch.Tensor):
        return torch.as_tensor(value).to(example.device, example.dtype, copy=True)
    return value
