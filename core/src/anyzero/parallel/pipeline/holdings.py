"""Which rank holds each tensor of a model, from the stages that use it."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import nn

from anyzero.mesh.param_spec import ParamSpec
from anyzero.parallel.pipeline.stage import Placement, TiedWeight
from anyzero.parallel.splitting import held_if

Users = Mapping[torch.Tensor, Collection[int]]
"""The stages that use each tensor, in the model's order of tensors."""


def ranks_using(stages: Collection[int], placement: Placement) -> list[int]:
    """The ranks of those stages, of which the first is the owner of what they share."""
    return list(dict.fromkeys(map(placement.rank_of, sorted(stages))))


def specs_of(
    users: Users, shapes: Mapping[torch.Tensor, Sequence[int]], placement: Placement, rank: int
) -> dict[torch.Tensor, ParamSpec]:
    """Each tensor is its owner's alone, but a buffer that several ranks use stays on all."""
    specs = {}
    for tensor, stages in users.items():
        owner, *others = ranks_using(stages, placement)
        if placement.ranks > 1 and (isinstance(tensor, nn.Parameter) or not others):
            specs[tensor] = held_if("pp", shapes[tensor], owner == rank)
    return specs


def tied_weights_of(users: Users, placement: Placement) -> list[TiedWeight]:
    ranks = {tensor: ranks_using(stages, placement) for tensor, stages in users.items()}
    return [
        TiedWeight(tensor, owner, tuple(borrowers))
        for tensor, (owner, *borrowers) in ranks.items()
        if borrowers and isinstance(tensor, nn.Parameter)
    ]
