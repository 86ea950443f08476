"""The library's calls, for a collective that is made of several steps."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from anyzero.hal.collectives import Collectives, Group, Handle
from anyzero.mesh.mesh import RankGroup


class Links(NamedTuple):
    """The library's calls, as the transport lends them for the span of one collective."""

    collectives: Collectives
    group_of: Callable[[RankGroup], Group]

    def all_gather(self, whole: torch.Tensor, own: torch.Tensor, among: RankGroup) -> Handle:
        return self.collectives.all_gather(whole, own, self.group_of(among))

    def all_to_all(self, received: torch.Tensor, sent: torch.Tensor, among: RankGroup) -> Handle:
        return self.collectives.all_to_all(received, sent, self.group_of(among))

    def all_reduce(self, tensor: torch.Tensor, among: RankGroup) -> Handle:
        return self.collectives.all_reduce(tensor, self.group_of(among))
