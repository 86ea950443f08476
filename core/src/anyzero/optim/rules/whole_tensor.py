"""Rules for the optimizers whose step needs more of a parameter than this rank's shard."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch.optim import Optimizer

from anyzero.optim.probe.trials import Twin
from anyzero.optim.rules.torch_rule import TorchRule
from anyzero.optim.shards import FlatShard, ParamShard
from anyzero.zero.transport import Transport

_MOMENTUM = "momentum_buffer"


class LambRule(TorchRule):
    """The rule for LAMB, which needs the norm of each parameter and of its update.

    Every rank steps on its shard of every parameter, empty or not, so one all-reduce gives all.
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
    """

    def _update(self, used: list[ParamShard]) -> None:
        super()._update([param for param in used if not self._spans_shards(param)])
        for _, of_flat in groupby(filter(self._spans_shards, used), lambda param: param.flat):
            # All of a flat's are sent before any is stepped, so that the ranks work side by side.
            for matrix in list(filter(None, map(self._assemble, of_flat))):
                self._step_whole(*matrix)

    def _spans_shards(self, param: ParamShard) -> bool:
        is_matrix = self._optimizer.param_groups[param.group].get("use_muon", True)
        return is_matrix and len(param.flat.layout.shards_of(param.segment)) > 1

    def _assemble(self, param: ParamShard) -> tuple[ParamShard, torch.Tensor, torch.Tensor] | None:
        """The whole gradient and momentum, on the ranks that need them. Collective."""
        master = self._masters[param.index]
        state = self.live_state(param)
        if state.get(_MOMENTUM) is None:
            state[_MOMENTUM] = torch.zeros_like(master)
        assert master.grad is not None
        gradient = param.flat.assemble(param.local_slice(master.grad))
        momentum = param.flat.assemble(param.local_slice(state[_MOMENTUM]))
        return None if param.is_empty else (param, gradient, momentum)

    def _step_whole(
        self, param: ParamShard, gradient: torch.Tensor, momentum: torch.Tensor
    ) -> None:
        master, span = self._masters[param.index], param.in_parameter
        weights = torch.zeros_like(gradient)  # the direction does not depend on them
        weights.view(-1)[span].copy_(master)
        group = self._optimizer.param_groups[param.group]
        twin = Twin(self._optimizer, [{**group, "params": [weights]}])
        weights.grad, twin.optimizer.state[weights][_MOMENTUM] = gradient, momentum
        twin.step()
        master.copy_(weights.view(-1)[span])
        self.live_state(param)[_MOMENTUM].copy_(momentum.view(-1)[span])
