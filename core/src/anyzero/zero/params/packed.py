"""The tensors that make up a quantised weight: its codes, and the scales that give them meaning."""

from collections.abc import Iterable, Iterator

import torch
from torch import nn


class Packed:
    """What the class of such a tensor gains. It is frozen, and no cast may touch it."""

    def is_floating_point(self) -> bool:
        """`Module.to` and the config's precision go by this. Codes may lie in a float's bytes."""
        return False

    def scales(self) -> list["Scales"]:
        """The tensors without which this one cannot be read."""
        return []


class Scales(Packed, nn.Parameter):
    """A tensor that is needed to decode a quantised weight."""


def with_scales(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    for tensor in tensors:
        yield tensor
        if isinstance(tensor, Packed):
            yield from tensor.scales()
