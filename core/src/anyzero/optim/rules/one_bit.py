"""The rule for the 1-bit optimizers, which sum their own gradients in most steps."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from anyzero.optim.classes.one_bit import OneBitOptimizer, Ranks, is_apart
from anyzero.optim.one_bit.signs import PendingMean, SignAverage
from anyzero.optim.one_bit.sketch import NormSketch
from anyzero.optim.probe.trials import small_shape
from anyzero.optim.rules.torch_rule import TorchRule
from anyzero.optim.shards import FlatShard, ParamShard
from anyzero.zero.params.flat import Flat
from anyzero.zero.reduce.reducer import Reducer
from anyzero.zero.transport import Transport

_OWN_KEYS = ("exp_avg", "checksum")
"""Besides the weights, what differs between ranks that are apart."""


class OneBitRule(TorchRule):
    """The rule that runs such an optimizer's step at stage 0, and gives it the other ranks.

    Before an exact step, backward reduces the gradients as ever. Before any other it leaves them
    on their ranks, unless the script asks for their sum.
    """

    _optimizer: OneBitOptimizer

    def __init__(
        self, optimizer: OneBitOptimizer, shards: Sequence[FlatShard], reducer: Reducer
    ) -> None:
        super().__init__(optimizer, shards)
        self._transport = reducer.transport
        self._unreduced: dict[Flat, torch.Tensor] = {}
        """During a step, this rank's term of each sum that backward has not made."""
        self._apart: list[ParamShard] = []
        """The parameters whose weights differ between the ranks."""
        self._signs: dict[Flat, SignAverage] = {}
        if self._transport.mesh.size > 1:
            self._sketch = NormSketch([len(s.gradient.shard) for s in shards], self._transport)
            for gradient in (shard.gradient for shard in shards):
                self._signs[gradient.flat] = SignAverage(gradient.flat)
                gradient.errors = self._signs[gradient.flat].errors
            reducer.leave_sums_to_step_if(self._next_step_is_frozen)

    def measure_unreduced(self) -> torch.Tensor | None:
        self._unreduced = {}
        if not (self._signs and self._next_step_is_frozen()):
            return None
        gradients = [shard.gradient for shard in self._shards]
        self._unreduced = {g.flat: g.take_unreduced() for g in gradients if not g.is_reduced}
        return self._sketch.squares_of_sum([self._unreduced.get(g.flat) for g in gradients])

    def own_state(self) -> dict[str, Any]:
        own = {param.segment.name: self._own_tensors(param) for param in self._now_apart()}
        return {
            name: {key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()}
            for name, tensors in own.items()
        }

    def load_own_state(self, saved: Mapping[str, Any]) -> None:
        """What does not fit is left out. The next step then takes the weights to be edited."""
        self._apart = self._now_apart()
        for param in self._apart:
            given, tensors = saved.get(param.segment.name, {}), self._own_tensors(param)
            if all(getattr(given.get(k), "shape", None) == t.shape for k, t in tensors.items()):
                for key, tensor in tensors.items():
                    tensor.copy_(given[key])
        for flat in {param.flat for param in self._apart}:
            flat.round_master()

    # ---- Internals -------------------------------------------------------------------------------

    def _next_step_is_frozen(self) -> bool:
        return not self._optimizer._next_step_is_exact(self.store)

    def _gradient_of(self, shard: FlatShard, scale: torch.Tensor) -> torch.Tensor:
        flat = shard.gradient.flat
        if (term := self._unreduced.get(flat)) is None:
            return super()._gradient_of(shard, scale)
        # The optimizer takes the ranks' mean, and these were divided to be summed.
        return term.to(flat.master[:]).mul_(scale * self._transport.mesh.size)

    def _update(self, used: list[ParamShard]) -> None:
        self._rejoin_forgotten()
        # Ranks that meet bring together even the parameters that this step has not used.
        params = {self.stand_ins[p.index]: p for p in self._params if self._keeps(p)}
        try:
            if self._signs:
                ranks = _EngineRanks(params, self._signs, self._unreduced, self._transport)
                self._optimizer._ranks = ranks
            self._step_on(list(params.values()))
        finally:
            vars(self._optimizer).pop("_ranks", None)
        self._apart = self._now_apart()

    def _rejoin_forgotten(self) -> None:
        """If a script resets the state while ranks are apart, no meeting would ever join them."""
        for param in self._apart:
            if not is_apart(self._state_if_any(param)):
                self._transport.broadcast(self._masters[param.index], param.flat.group.copies)

    def _now_apart(self) -> list[ParamShard]:
        return [param for param in self._params if is_apart(self._state_if_any(param))]

    def _state_if_any(self, param: ParamShard) -> Mapping[str, Any]:
        state: Mapping[str, Any] = self.store.get(self.stand_ins[param.index], {})
        return state

    def _own_tensors(self, param: ParamShard) -> dict[str, torch.Tensor]:
        state = self.live_state(param)
        return {"weights": self._masters[param.index], **{key: state[key] for key in _OWN_KEYS}}

    def _example(self, param: ParamShard) -> dict[str, Any]:
        """A trial would not do, since a group's mask fits only its own parameters."""
        shape, dtype = small_shape(len(param.segment.shape)), self._masters[param.index].dtype
        key = param.group, len(shape), dtype
        if key not in self._examples:
            sample = torch.zeros(shape, dtype=dtype, device=self._transport.device)
            self._examples[key] = self._optimizer._fill_state({}, sample)
        return self._examples[key]


class _EngineRanks(Ranks):
    """The job's ranks during one step. Every method is collective."""

    def __init__(
        self,
        params: Mapping[torch.Tensor, ParamShard],
        signs: Mapping[Flat, SignAverage],
        unreduced: Collection[Flat],
        transport: Transport,
    ) -> None:
        """`params` are by their stand-ins."""
        self.size = transport.mesh.size
        self._params, self._signs = params, signs
        self._unreduced, self._transport = unreduced, transport

    def average(self, tensors: Sequence[torch.Tensor]) -> None:
        packed = torch.cat([tensor.reshape(-1) for tensor in tensors])
        self._transport.all_reduce("a 1-bit optimizer's exact values", packed)
        means = packed.div_(self.size).split([tensor.numel() for tensor in tensors])
        for tensor, mean in zip(tensors, means, strict=True):
            tensor.copy_(mean.view(tensor.shape))

    def average_gradients(self, parameters: Iterable[torch.Tensor]) -> None:
        for flat, members in self._by_flat(parameters).items():
            if flat in self._unreduced:
                self.average([p.grad for p in members.values() if p.grad is not None])

    def average_signs(
        self, parameters: Iterable[torch.Tensor], values_of: Callable[[torch.Tensor], torch.Tensor]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """One flat travels while the next is worked out, so two at most take memory."""
        last: Iterable[tuple[torch.Tensor, torch.Tensor]] = ()
        for flat, members in self._by_flat(parameters).items():
            pending = self._signs[flat].start((name, values_of(p)) for name, p in members.items())
            yield from last
            last = _once_arrived(members, pending)
        yield from last

    def _by_flat(self, parameters: Iterable[torch.Tensor]) -> dict[Flat, dict[str, torch.Tensor]]:
        """And then by name."""
        found = defaultdict[Flat, dict[str, torch.Tensor]](dict)
        for parameter in parameters:
            param = self._params[parameter]
            found[param.flat][param.segment.name] = parameter
        return found


def _once_arrived(
    members: Mapping[str, torch.Tensor], pending: PendingMean
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for name, mean in pending.wait().items():
        yield members[name], mean.to(members[name].dtype)
