"""Run the caller's own optimizer on views of the shards."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.optim import Optimizer

from anyzero._torch_private import map_tensors
from anyzero.optim import packing
from anyzero.optim._torch_private import tensors_in
from anyzero.optim.grad_stats import GradStats
from anyzero.optim.kinds import is_known, start_state
from anyzero.optim.probe.trace import Trace
from anyzero.optim.probe.trials import samples, small_shape, try_out
from anyzero.optim.rules.base import Rule
from anyzero.optim.rules.guard import Guard
from anyzero.optim.shards import FlatShard, ParamShard, standing_in
from anyzero.zero.offload.arrays import Array
from anyzero.zero.params.flat import Flat
from anyzero.zero.params.local_slice import LocalSlice


class TorchRule(Rule):
    """The rule for an optimizer with no fused op, whose own `step` is run.

    In place of each parameter it is given a *stand-in*, and keeps the state under that. Here a
    stand-in is a view of this rank's shard of the master weights.
    """

    def __init__(
        self, optimizer: Optimizer, shards: Sequence[FlatShard], guard: Guard | None = None
    ) -> None:
        super().__init__(optimizer, shards)
        self.guard = guard
        self._masters = [_master_of(param) for param in self._params]
        self.stand_ins = list(self._masters)
        self._views = {shard.gradient.flat: self._masters[shard.indices] for shard in shards}
        self._examples: dict[tuple[int, int, torch.dtype], dict[str, Any]] = {}
        self._counts: dict[torch.Tensor, int] | None = None
        # A script must find the same keys on every rank, even on one that keeps none of the state.
        self._blanks = defaultdict[int, dict[str, Any]](dict)
        self._steps_elsewhere = Counter[int]()
        # Some optimizers look up a parameter's settings by its position in its group.
        self._keeps_positions = self.is_replicated and not is_known(optimizer)

    # ---- The step --------------------------------------------------------------------------------

    def step(self, stats: GradStats) -> None:
        if not stats.outcome.applied:
            return
        self._counts, used = None, []
        for shard in self._shards:
            if not any(stats.outcome.used[shard.indices]):
                continue
            gradient = self._gradient_of(shard, stats.scale)
            for param in shard.params:
                if stats.outcome.used[param.index]:
                    master = self._masters[param.index]
                    master.grad = gradient[param.in_shard].view(master.shape)
                    used.append(param)
        try:
            with self.lending_weights():
                self._update(used)
        finally:
            for master in self._masters:
                master.grad = None
        self._steps_elsewhere.update(param.index for param in used if not self._keeps(param))

    def _gradient_of(self, shard: FlatShard, scale: torch.Tensor) -> torch.Tensor:
        """The shard's gradient times the scale, in its master's place and dtype."""
        master = shard.gradient.flat.master[:]
        if not shard.gradient.is_reduced:  # it was used only where other boxes of it are
            return torch.zeros_like(master)
        return shard.gradient.shard[:].to(master).mul_(scale.to(master.device))

    @contextmanager
    def lending_weights(self) -> Iterator[None]:
        """The stand-ins hold the weights, and what the body leaves in them is kept. Collective."""
        views = [stand_in.detach() for stand_in in self.stand_ins]
        yield
        for stand_in, view in zip(self.stand_ins, views, strict=True):
            if stand_in.data_ptr() != view.data_ptr():  # the optimizer has assigned to `.data`
                stand_in.data = view.copy_(stand_in.detach())
        self._take_back_weights()
        for flat in self._views:
            flat.round_master()

    def _take_back_weights(self) -> None:
        """Bring the stand-ins' values into the masters, of which these ones are views already."""

    def views_of_master(self, flat: Flat) -> list[torch.Tensor]:
        return self._views.get(flat, [])

    def _keeps(self, param: ParamShard) -> bool:
        """Whether this rank steps the parameter's stand-in, and so has state for it."""
        return not param.is_empty

    def _update(self, used: list[ParamShard]) -> None:
        """`used` are of the same parameters on every rank, and their masters have gradients."""
        own = [param for param in used if self._keeps(param)]
        if self.guard is None:
            self._step_on(own)
            return
        # A group with nothing on this rank steps a decoy, so that it counts the step as others do.
        idle = {param.group: param for param in used}
        for param in own:
            idle.pop(param.group, None)
        decoys = {group: self._decoy(param) for group, param in idle.items()}
        trace = self._trace(own)
        self.guard.step(lambda: self._step_on(own, decoys), trace, {param.group for param in own})

    def _step_on(
        self,
        params: list[ParamShard],
        decoys: Mapping[int, torch.Tensor] | None = None,
        **options: Any,
    ) -> None:
        groups: list[list[torch.Tensor]] = [[] for _ in self._optimizer.param_groups]
        for param in params:
            groups[param.group].append(self.stand_ins[param.index])
            if not self.live_state(param):  # it may ask whether a tensor is in its state
                del self.store[self.stand_ins[param.index]]
        spares = list((decoys or {}).values())
        if self._keeps_positions:
            kept = {p.parameter: self.stand_ins[p.index] for p in self._params if self._keeps(p)}
            for tensors, group in zip(groups, self._optimizer.param_groups, strict=True):
                tensors.clear()
                for parameter in group["params"]:
                    if parameter not in kept:
                        spares.append(parameter.new_empty(0))
                    tensors.append(kept[parameter] if parameter in kept else spares[-1])
        for index, decoy in (decoys or {}).items():
            groups[index].append(decoy)
        try:
            with standing_in(self._optimizer, groups, self.store):
                for param in params:
                    start_state(self._optimizer, self.stand_ins[param.index])
                self._optimizer.step(**options)
        finally:
            for spare in spares:
                self.store.pop(spare, None)

    def _decoy(self, param: ParamShard) -> torch.Tensor:
        given = self._samples(param)
        values, gradient = given[0].clone(), given[1].clone()
        vars(values).update(vars(param.parameter))
        values.grad = gradient
        return values

    def _trace(self, params: Sequence[ParamShard]) -> Trace:
        """One that follows the weights, gradients and state of these parameters."""
        trace = Trace()
        for param in params:
            stand_in = self.stand_ins[param.index]
            trace.follow(param.index, tensors_in([stand_in, stand_in.grad]))
            self.follow_state(trace, param)
        return trace

    def follow_state(self, trace: Trace, param: ParamShard) -> None:
        state, shape = self.live_state(param), self._shape_here(param)
        shaped = [value for key, value in state.items() if self.is_shaped(param, key, value, shape)]
        trace.follow(param.index, shaped)

    # ---- State -----------------------------------------------------------------------------------

    def keys_of(self, param: ParamShard) -> dict[str, bool]:
        shape = small_shape(len(param.segment.shape))
        return {k: getattr(v, "shape", None) == shape for k, v in self._example(param).items()}

    def live_state(self, param: ParamShard) -> dict[str, Any]:
        """The very dict in which the state is kept."""
        if self._keeps(param):
            state: dict[str, Any] = self.store.setdefault(self.stand_ins[param.index], {})
            return state
        blank = self._blanks[param.index]
        if steps := self._steps_elsewhere.pop(param.index, 0):
            blank.update(self._blank(param) | blank)
            if "step" in blank:
                blank["step"] += steps
        return blank

    def entries(self, param: ParamShard) -> dict[str, Any]:
        self._counts = None  # the caller may change one
        return self._with_slices(param, self.live_state(param))

    def set_entry(self, param: ParamShard, key: str, value: Any) -> None:
        state, span = self.live_state(param), self.span_of(param)
        if self.is_shaped(param, key, value, self.shape_of_state(param)):
            master = self._masters[param.index]
            dtype = master.dtype if value.is_floating_point() else value.dtype
            own = value.detach().reshape(-1)[span].to(master.device, dtype, copy=True)
            value = own.view(self._shape_here(param))
        state[key], self._counts = value, None

    def drop_entry(self, param: ParamShard, key: str) -> None:
        del self.live_state(param)[key]

    def state_of(self, param: ParamShard) -> dict[str, Any]:
        if not self._shape_here(param).numel():
            return {}
        state = self._with_slices(param, self.live_state(param))
        if isinstance(state.get("step"), torch.Tensor):
            state["step"] = self._step_counts()[self.stand_ins[param.index]]
        return {k: packing.pack(v, self._optimizer) for k, v in state.items() if v is not None}

    def replace_state(
        self, param: ParamShard, shaped: Mapping[str, torch.dtype], plain: Mapping[str, Any]
    ) -> dict[str, LocalSlice]:
        state, self._counts = self.live_state(param), None
        state.clear()
        if not shaped and not plain:
            return {}
        device, example = self._masters[param.index].device, self._example(param)
        for key, dtype in shaped.items():
            expected = getattr(example.get(key), "dtype", dtype)
            # A large tensor's state may be quantised, although the example's is not.
            dtype = expected if dtype.is_floating_point and expected.is_floating_point else dtype
            state[key] = torch.zeros(self._shape_here(param), dtype=dtype, device=device)
        local_slices = {key: self._slice(param, values) for key, values in state.items()}
        if not self._keeps(param):
            state.update({k: v for k, v in self._blank(param).items() if k in plain})
            plain = {key: value for key, value in plain.items() if key == "step"}
        for key, value in plain.items():
            value = map_tensors(lambda t: t.to(device if t.dim() else t.device, copy=True), value)
            state[key] = _like(example.get(key), packing.unpack(value, self._optimizer))
        return local_slices

    def state_tensors(self) -> list[Array]:
        states = [list(self.store.get(tensor, {}).values()) for tensor in self.stand_ins]
        return list(packing.plain_tensors_in(states, self._optimizer))

    def _shape_here(self, param: ParamShard) -> torch.Size:
        """That of the parameter's stand-in, and so of the state that is shaped like it."""
        return self._masters[param.index].shape

    def _with_slices(self, param: ParamShard, state: dict[str, Any]) -> dict[str, Any]:
        shape = self._shape_here(param)
        shaped = [key for key, value in state.items() if self.is_shaped(param, key, value, shape)]
        for key in shaped:
            state[key] = state[key].contiguous()
        return state | {key: self._slice(param, state[key]) for key in shaped}

    def _slice(self, param: ParamShard, values: torch.Tensor) -> LocalSlice:
        return param.local_slice(values, self.span_of(param))

    def _blank(self, param: ParamShard) -> dict[str, Any]:
        """State with the usual keys and none of the values, before its first step."""
        master, shaped, blank = self._masters[param.index], self.keys_of(param), {}
        for key, value in self._example(param).items():
            if key == "step":
                blank[key] = value * 0
            elif shaped[key]:
                blank[key] = master.new_empty(0)
            elif isinstance(value, torch.Tensor):
                blank[key] = torch.full(value.shape, torch.nan, device=value.device)
        return blank

    def _step_counts(self) -> dict[torch.Tensor, int]:
        """Counts may be on the device, so all are read in one wait."""
        if self._counts is None:
            steps = {m: self.store.get(m, {}).get("step") for m in self.stand_ins}
            found = {m: step for m, step in steps.items() if isinstance(step, torch.Tensor)}
            device = next(iter(found.values())).device
            counts = torch.stack([step.to(device).view(()) for step in found.values()]).tolist()
            self._counts = dict(zip(found, map(int, counts), strict=True))
        return self._counts

    def _example(self, param: ParamShard) -> dict[str, Any]:
        """The state of a small tensor like the parameter. It is empty if a twin cannot step."""
        key = param.group, len(param.segment.shape), self._masters[param.index].dtype
        if key not in self._examples:
            self._examples[key] = {}
            with suppress(Exception):
                group = self._optimizer.param_groups[param.group]
                _, state = try_out(self._optimizer, group, self._samples(param))
                self._examples[key] = {k: v for k, v in state.items() if v is not None}
        return self._examples[key]

    def _samples(self, param: ParamShard) -> torch.Tensor:
        """The values and the gradient of a small tensor like the parameter."""
        master = self._masters[param.index]
        return samples(small_shape(len(param.segment.shape)), master.device).to(master.dtype)[:2]


def _master_of(param: ParamShard) -> torch.Tensor:
    master = param.flat.master[param.in_shard]
    if param.is_empty:  # as a view, it would start where a neighbour does
        master = master.new_empty(0)
    master = master.view(param.segment.shape) if param.is_whole else master
    vars(master).update(vars(param.parameter))  # some optimizers read marks on the parameters
    return master


def _like(example: Any, value: Any) -> Any:
    """Optimizers are particular about the type and the device of their counts and scalars."""
    if isinstance(example, torch.Tensor) and example.numel() == 1:
        values = torch.as_tensor(value).to(example.device, example.dtype)
        return values.view(example.shape) if values.numel() == 1 else values
    return value
