"""Rules for the optimizers whose step needs more of a parameter than this rank's piece."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch.optim import Optimizer

from anyzero.optim.probe.trials import Twin
from anyzero.optim.rules.torch_rule import TorchRule
from anyzero.optim.shards import Piece, Shard
from anyzero.zero.transport import Transport

_MOMENTUM = "momentum_buffer"


class LambRule(TorchRule):
    """Every rank steps on every piece, empty or not, so one all-reduce adds up all the norms."""

    def __init__(self, optimizer: Optimizer, shards: Sequence[Shard], transport: Transport) -> None:
        super().__init__(optimizer, shards)
        self._transport = transport

    def _update(self, pieces: list[Piece]) -> None:
        self._step_on(pieces, sum_over_ranks=self._sum)

    def _sum(self, squares: torch.Tensor) -> None:
        on_device = squares.to(self._transport.device)
        self._transport.reduce("LAMB's norms", on_device, on_device).wait()
        squares.copy_(on_device)


class MuonRule(TorchRule):
    """A matrix within one shard is stepped there. One that spans several is put together first.

    Only the ranks that hold some of it keep it, and a shard has two ends, so no rank has more
    than three such matrices at a time.
    """

    def _update(self, pieces: list[Piece]) -> None:
        super()._update([piece for piece in pieces if not self._is_split_matrix(piece)])
        for _, of_flat in groupby(filter(self._is_split_matrix, pieces), lambda piece: piece.flat):
            # All of a flat's are sent before any is stepped, so that the ranks work side by side.
            for matrix in list(filter(None, map(self._assemble, of_flat))):
                self._step_whole(*matrix)

    def _is_split_matrix(self, piece: Piece) -> bool:
        is_matrix = self._optimizer.param_groups[piece.group].get("use_muon", True)
        return is_matrix and len(piece.flat.layout.parts_of(piece.segment)) > 1

    def _assemble(self, piece: Piece) -> tuple[Piece, torch.Tensor, torch.Tensor] | None:
        """The whole gradient and momentum, on the ranks that need them. Collective."""
        master = self._masters[piece.index]
        state = self._optimizer.state[master]
        if not state:
            state[_MOMENTUM] = torch.zeros_like(master)
        assert master.grad is not None
        gradient = piece.flat.assemble(piece.holding(master.grad))
        momentum = piece.flat.assemble(piece.holding(state[_MOMENTUM]))
        return None if piece.is_empty else (piece, gradient, momentum)

    def _step_whole(self, piece: Piece, gradient: torch.Tensor, momentum: torch.Tensor) -> None:
        master, span = self._masters[piece.index], piece.in_parameter
        weights = torch.zeros_like(gradient)  # the direction does not depend on them
        weights.view(-1)[span].copy_(master)
        twin = Twin(self._optimizer, self._optimizer.param_groups[piece.group], weights)
        twin.state[_MOMENTUM] = momentum
        twin.step(gradient)
        master.copy_(weights.view(-1)[span])
        self._optimizer.state[master][_MOMENTUM].copy_(momentum.view(-1)[span])
