"""What an encoded collective is made of: the library's calls, and the work that follows them."""

from collections.abc import Callable, Sequence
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


class Decoding:
    """The handle of records that are on their way. Waiting for it decodes them, once.

    On a device that happens on a side stream, and holds up neither the host nor compute.
    """

    def __init__(
        self, arrival: Handle, decode: Callable[[], None], buffers: Sequence[torch.Tensor]
    ) -> None:
        """The `buffers` last as long as it does, which is until compute has been made to wait."""
        self._arrival, self._decode, self._buffers = arrival, decode, buffers
        self._is_decoded = False

    def wait(self) -> None:
        if not self._is_decoded:
            self._arrival.wait()
            with torch.inference_mode(False), torch.no_grad():
                self._decode()
            self._is_decoded = True
