"""Run the caller's own optimizer on whole tensors."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch.optim import Optimizer

from anyzero.optim.rules.guard import Guard
from anyzero.optim.rules.torch_rule import TorchRule
from anyzero.optim.shards import FlatShard, ParamShard
from anyzero.zero.params.local_slice import LocalSlice
from anyzero.zero.transport import Transport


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
        transport: Transport,
        guard: Guard | None,
    ) -> None:
        super().__init__(optimizer, shards, guard)
        self.is_replicated, self._keeps_positions = guard is None, True
        self._transport, self._owners = transport, _choose_owners(self._params)
        self._sent = [p for p in self._params if self.is_replicated or len(_holders(p)) > 1]
        for param in self._sent:
            self.stand_ins[param.index] = self._masters[param.index].new_empty(0)
            vars(self.stand_ins[param.index]).update(vars(param.parameter))

    def span_of(self, param: ParamShard) -> slice:
        return slice(0, self._shape_here(param).numel())

    def assemble(self, param: ParamShard, local: LocalSlice) -> torch.Tensor:
        values = torch.empty(param.segment.shape, dtype=local.dtype, device=self._transport.device)
        values.view(-1)[local.span].copy_(local.read())
        self._transport.broadcast(values, param.flat.group.ranks, self._owners[param.index])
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
        device = self._transport.device
        for param in self._sent:
            ranks, owner = param.flat.group.ranks, self._owners[param.index]
            whole = self.stand_ins[param.index].detach().view(-1)
            master = self._masters[param.index].view(-1)
            if self._keeps(param):
                master.copy_(whole[param.in_parameter])
            if self.is_replicated:
                continue
            for holder, span in _holders(param).items():
                if ranks.rank == owner != holder:
                    self._transport.send(whole[span].to(device), ranks, holder)
                elif ranks.rank == holder != owner:
                    values = master.to(device)
                    self._transport.receive(values, ranks, owner)
                    master.copy_(values)

    def _collect(self, param: ParamShard, own: torch.Tensor) -> torch.Tensor:
        """From each rank's part, a whole tensor on the owner and an empty one elsewhere."""
        if self.is_replicated:
            return param.flat.assemble(param.local_slice(own)).to(own.device)
        ranks, owner = param.flat.group.ranks, self._owners[param.index]
        if ranks.rank != owner:
            if not param.is_empty:
                self._transport.send(own.to(self._transport.device), ranks, owner)
            return own.new_empty(0)
        whole = torch.empty(param.segment.shape, dtype=own.dtype, device=self._transport.device)
        for holder, span in _holders(param).items():
            if holder == owner:
                whole.view(-1)[span].copy_(own)
            else:
                self._transport.receive(whole.view(-1)[span], ranks, holder)
        return whole.to(own.device)

    def _keeps(self, param: ParamShard) -> bool:
        is_owner = self.is_replicated or self._owners[param.index] == param.flat.group.ranks.rank
        return is_owner and param.segment.shape.numel() > 0

    def _shape_here(self, param: ParamShard) -> torch.Size:
        return param.segment.shape if self._keeps(param) else torch.Size([0])


def _holders(param: ParamShard) -> dict[int, slice]:
    """Each rank of the shard group that has some of the parameter, and which positions."""
    layout, segment = param.flat.layout, param.segment
    return {
        param.flat.group.rank_with(index): segment.overlap(layout.shard(index))[0]
        for index in layout.shards_of(segment)
    }


def _choose_owners(params: Sequence[ParamShard]) -> dict[int, int]:
    """Those that must be sent anyway go, the largest first, to the rank that has the least."""
    owners, loads = {}, Counter[int]()
    for param in sorted(params, key=lambda p: (len(_holders(p)) > 1, -p.segment.shape.numel())):
        holders = list(_holders(param))
        ranks = holders if len(holders) == 1 else [*holders, *range(param.flat.group.ranks.size)]
        owners[param.index] = min(ranks, key=loads.__getitem__)
        loads[owners[param.index]] += param.segment.shape.numel()
    return owners
