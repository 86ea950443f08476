"""Run the caller's own optimizer on whole tensors."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch.optim import Optimizer

from anyzero.optim.rules.guard import Guard
from anyzero.optim.rules.routes import Route
from anyzero.optim.rules.torch_rule import TorchRule
from anyzero.optim.shards import FlatShard, ParamShard
from anyzero.zero.params.local_slice import LocalSlice
from anyzero.zero.plan.layout import Segment


class OwnerRule(TorchRule):
    """The rule for an optimizer that needs whole tensors, such as Adafactor.

    Each parameter has an *owner*, the one rank that steps it and keeps its state. One that lies
    within a shard is owned there. Any other is sent to its owner for the step, and sent back.

    With no guard, the optimizer may combine parameters, so every rank owns them all.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        shards: Sequence[FlatShard],
        routes: Mapping[int, Route],
        guard: Guard | None,
        keeps_unsplit_state: bool = False,
    ) -> None:
        super().__init__(optimizer, shards, guard)
        self.is_replicated, self._keeps_positions = guard is None, True
        self._routes, self.keeps_unsplit_state = routes, keeps_unsplit_state
        self._sent = [
            p for p in self._params if self.is_replicated or not routes[p.index].is_in_place
        ]
        for param in self._sent:
            self.stand_ins[param.index] = self._masters[param.index].new_empty(0)
            vars(self.stand_ins[param.index]).update(vars(param.parameter))

    def shape_of_state(self, param: ParamShard) -> torch.Size:
        return self._routes[param.index].shape

    def span_of(self, param: ParamShard) -> slice:
        return slice(0, self._shape_here(param).numel())

    def assemble(self, param: ParamShard, local: LocalSlice) -> torch.Tensor:
        route = self._routes[param.index]
        values = torch.empty(route.shape, dtype=local.dtype, device=route.transport.device)
        values.view(-1)[local.span].copy_(local.read())
        route.transport.broadcast(values, route.among, route.owner)
        return values

    @contextmanager
    def lending_weights(self) -> Iterator[None]:
        try:
            for param in self._sent:
                master, stand_in = self._masters[param.index], self.stand_ins[param.index]
                stand_in.data = self._collect(param, master)
                if master.grad is not None:
                    gradient = self._collect(param, master.grad)
                    stand_in.grad = gradient if self._keeps(param) else None
            with super().lending_weights():
                yield
        finally:
            for param in self._sent:
                stand_in = self.stand_ins[param.index]
                stand_in.grad, stand_in.data = None, stand_in.new_empty(0)

    def _take_back_weights(self) -> None:
        for param in self._sent:
            whole, master = self.stand_ins[param.index].detach(), self._masters[param.index]
            if self.is_replicated:
                master.view(-1).copy_(whole.view(-1)[param.in_parameter])
            else:
                self._routes[param.index].hand_back(whole, master)

    def _collect(self, param: ParamShard, own: torch.Tensor) -> torch.Tensor:
        if self.is_replicated:
            return param.flat.assemble(param.local_slice(own)).to(own.device)
        return self._routes[param.index].collect(own)

    def _keeps(self, param: ParamShard) -> bool:
        route = self._routes[param.index]
        return (self.is_replicated or route.is_owner) and route.shape.numel() > 0

    def _shape_here(self, param: ParamShard) -> torch.Size:
        return self.shape_of_state(param) if self._keeps(param) else torch.Size([0])

    def _slice(self, param: ParamShard, values: torch.Tensor) -> LocalSlice:
        shape = self.shape_of_state(param)
        segment = Segment(param.segment.name, shape, 0, shape.numel())
        return LocalSlice(segment, self.span_of(param), [values.view(-1)])
