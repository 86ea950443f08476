"""Rules for the optimizers whose step needs more of a parameter than this rank's shard."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

import torch
from torch.optim import Optimizer

from anyzero.mesh.param_spec import Box, Split
from anyzero.optim.probe.trials import Twin
from anyzero.optim.rules.routes import Route
from anyzero.optim.rules.torch_rule import TorchRule
from anyzero.optim.shards import FlatShard, ParamShard
from anyzero.zero.transport import Transport

_MOMENTUM = "momentum_buffer"


class LambRule(TorchRule):
    """The rule for LAMB, which needs the norm of each parameter and of its update.

    Every rank steps on its shard of every parameter, empty or not, so one all-reduce gives all.
    Where ranks have the same shard, both norms count it as often, which leaves their ratio alone.
    """

    def __init__(
        self, optimizer: Optimizer, shards: Sequence[FlatShard], transport: Transport
    ) -> None:
        super().__init__(optimizer, shards)
        self._transport = transport

    def _keeps(self, param: ParamShard) -> bool:
        return True

    def _update(self, used: list[ParamShard]) -> None:
        self._step_on(used, sum_over_ranks=self._sum)

    def _sum(self, squares: torch.Tensor) -> None:
        on_device = squares.to(self._transport.device)
        self._transport.all_reduce("LAMB's norms", on_device)
        squares.copy_(on_device)


class MuonRule(TorchRule):
    """The rule for Muon, which needs whole matrices.

    A matrix within one shard is stepped there. One that spans several is put together first.
    Only the ranks that hold some of it keep it, and a shard has two ends, so no rank has more
    than three such matrices at a time.

    A matrix that the model itself has split goes by its route to an owner, with its momentum.
    """

    def __init__(
        self, optimizer: Optimizer, shards: Sequence[FlatShard], routes: Mapping[int, Route]
    ) -> None:
        super().__init__(optimizer, shards)
        self._routes = routes

    def _update(self, used: list[ParamShard]) -> None:
        sent = [param for param in used if param.index in self._routes and self._is_muons(param)]
        for batch in _one_for_each_owner(sent, self._routes):
            self._step_at_owners(batch)
        done = {param.index for param in sent}
        used = [param for param in used if param.index not in done]
        super()._update([param for param in used if not self._spans_shards(param)])
        for _, of_flat in groupby(filter(self._spans_shards, used), lambda param: param.flat):
            # All of a flat's are sent before any is stepped, so that the ranks work side by side.
            for matrix in list(filter(None, map(self._assemble, of_flat))):
                self._step_whole(*matrix)

    def _is_muons(self, param: ParamShard) -> bool:
        return bool(self._optimizer.param_groups[param.group].get("use_muon", True))

    def _spans_shards(self, param: ParamShard) -> bool:
        shards = 1 if param.flat.owns_all else len(param.flat.layout.shards_of(param.segment))
        return self._is_muons(param) and shards > 1

    def _own_parts(self, param: ParamShard) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Of the weights, the gradient and the momentum."""
        master = self._masters[param.index]
        state = self.live_state(param)
        if state.get(_MOMENTUM) is None:
            state[_MOMENTUM] = torch.zeros_like(master)
        assert master.grad is not None
        return master, master.grad, state[_MOMENTUM]

    def _assemble(self, param: ParamShard) -> tuple[ParamShard, torch.Tensor, torch.Tensor] | None:
        """The whole gradient and momentum, on the ranks that need them. Collective."""
        _, *parts = self._own_parts(param)
        gradient, momentum = (param.flat.assemble(param.local_slice(part)) for part in parts)
        return None if param.is_empty else (param, gradient, momentum)

    def _step_whole(
        self, param: ParamShard, gradient: torch.Tensor, momentum: torch.Tensor
    ) -> None:
        master, span = self._masters[param.index], param.in_parameter
        weights = torch.zeros_like(gradient)  # the direction does not depend on them
        weights.view(-1)[span].copy_(master)
        self._step_twin(param, weights, gradient, momentum)
        master.copy_(weights.view(-1)[span])
        self.live_state(param)[_MOMENTUM].copy_(momentum.view(-1)[span])

    def _step_at_owners(self, params: list[ParamShard]) -> None:
        """All are sent before any is stepped, so that the owners work side by side."""
        routes = [self._routes[param.index] for param in params]
        parts = [self._own_parts(param) for param in params]
        wholes = [list(map(route.collect, own)) for route, own in zip(routes, parts, strict=True)]
        for param, route, whole in zip(params, routes, wholes, strict=True):
            if route.is_owner:
                self._step_twin(param, *whole)
        for route, (weights, _, momentum), own in zip(routes, wholes, parts, strict=True):
            route.hand_back(weights, own[0])
            route.hand_back(momentum, own[2])

    def _step_twin(
        self,
        param: ParamShard,
        weights: torch.Tensor,
        gradient: torch.Tensor,
        momentum: torch.Tensor,
    ) -> None:
        group = self._optimizer.param_groups[param.group]
        twin = Twin(self._optimizer, [{**group, "params": [weights]}])
        weights.grad, twin.optimizer.state[weights][_MOMENTUM] = gradient, momentum
        twin.step()


def cuts_a_matrix(split: Split) -> bool:
    """Whether a box has only a part of one. Muon takes three dimensions as a stack of matrices."""
    first = 1 if len(split.shape) == 3 else 0
    whole = Box.whole(split.shape).ranges[first:]
    return any(box.ranges[first:] != whole for box in split.boxes if not box.is_empty)


def _one_for_each_owner(
    params: list[ParamShard], routes: Mapping[int, Route]
) -> Iterable[list[ParamShard]]:
    batches, owned = defaultdict[int, list[ParamShard]](list), Counter[int]()
    for param in params:
        owner = routes[param.index].owner
        batches[owned[owner]].append(param)
        owned[owner] += 1
    return batches.values()
