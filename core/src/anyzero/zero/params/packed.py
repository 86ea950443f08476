"""The tensors that make up a quantised weight: its codes, and the scales that give them meaning."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn


class Packed:
    """What the class of such a tensor gains. It is frozen, and no cast may touch it."""

    def is_floating_point(self) -> bool:
        """`Module.to` and the config's precision go by this. Codes may lie in a float's bytes."""
        return False

    def scales(self) -> list[torch.Tensor]:
        """The tensors without which this one cannot be read."""
        return []


class Scales(Packed, nn.Parameter):
    """A tensor that is needed to decode a quantised weight."""

    def __setattr__(self, name: str, value: Any) -> None:
        """Scripts cast all vectors, or all of one dtype, by `.data`. They do not mean this one."""
        if name == "data" and value.dtype != self.dtype:
            value = self.data.to(value.device)
        super().__setattr__(name, value)


def with_scales(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    for tensor in tensors:
        yield tensor
        if isinstance(tensor, Packed):
            yield from tensor.scales()
