"""Reading and writing whole parameters from outside the model's forward."""

from collections.abc import Iterable
from types import TracebackType

import torch
from torch import nn

from anyzero._torch_private import version
from anyzero.errors import warn
from anyzero.zero.registry import Placement, placement_of


class GatheredParameters:
    """Make parameters whole inside a `with` block. Every rank must enter it, with the same ones.

    Afterwards every rank has the values that `modifier_rank` left in them. Without one, the block
    is for reading, and changes to sharded parameters are dropped. Tensors taken from the parameters
    stay valid after the block. Parameters that no engine holds are left alone.
    """

    def __init__(
        self,
        params: torch.Tensor | Iterable[torch.Tensor] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        if params is None or not enabled:
            params = []
        given = {params} if isinstance(params, torch.Tensor) else set(params)
        # Callers pass sets, whose order differs between ranks.
        self._placements = sorted(filter(None, map(placement_of, given)), key=_same_on_every_rank)
        self._modifier_rank = modifier_rank
        self._borrowed: dict[Placement, int] = {}
        for ranks in {placement.model.transport.ranks for placement in self._placements}:
            if modifier_rank is not None and not 0 <= modifier_rank < ranks:
                raise ValueError(f"modifier_rank must be from 0 to {ranks - 1}, or None.")

    def __enter__(self) -> None:
        for placement in self._placements:
            model, flat, position = placement
            if flat.resident or model.gather_if_running(flat):
                continue
            model.gatherer.drop_idle()  # so that ranks stay alike if only some run the model
            flat.lend(position)
            self._borrowed[placement] = version(placement.parameter)

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        try:
            if kind is None:  # after an error the other ranks may not be coming
                self._settle_changes()
        finally:
            for _, flat, position in self._borrowed:
                flat.take_back(position)
            self._borrowed.clear()

    @torch.no_grad()
    def _settle_changes(self) -> None:
        if self._modifier_rank is not None:
            for placement in self._placements:
                values = placement.parameter.detach().to(placement.flat.shard).contiguous()
                placement.model.transport.broadcast(
                    placement.segment.name, values, self._modifier_rank
                )
                placement.flat.overwrite(placement.position, values)
            return
        for (_, flat, position), at_entry in self._borrowed.items():
            if flat.borrowers[position] == 1 and version(flat.parameters[position]) != at_entry:
                warn(
                    "Changes made inside GatheredParameters were dropped. "
                    "To keep them, pass modifier_rank."
                )


def safe_get_full_fp32_param(param: torch.Tensor) -> torch.Tensor | None:
    """A copy of the parameter's master weights, or `None` if no engine holds it. Collective."""
    if (placement := placement_of(param)) is None:
        return None
    _, flat, position = placement
    flat.adopt_edits()
    return flat.assemble(flat.weights_of(position)).float()


def _same_on_every_rank(placement: Placement) -> tuple[int, str]:
    return placement.model.serial_number, placement.segment.name
