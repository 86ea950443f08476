"""A checkpoint's model as an ordinary state dict, read when it is needed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from anyzero.checkpoint.format.reader import Reader
from anyzero.checkpoint.format.values import Decoder
from anyzero.checkpoint.progress import Progress
from anyzero.errors import warn


@dataclass(frozen=True)
class LazyTensor:
    """A tensor of a checkpoint that is read, and cast to `dtype`, only when it is asked for."""

    reader: Reader
    name: str
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.reader.manifest.tensors[self.name].shape)

    def contiguous(self) -> torch.Tensor:
        """Read all of it."""
        return self.reader.whole(self.name, self.dtype)

    def chunks(self) -> Iterator[torch.Tensor]:
        return (chunk.to(self.dtype) for _, chunk in self.reader.chunks(self.name))


def lazy_state_dict(
    reader: Reader,
    dtype: torch.dtype | None = None,
    exclude_frozen: bool = False,
    extras: bool = True,
    decoder: Decoder | None = None,
) -> dict[str, Any]:
    """The saved model's state dict, with a `LazyTensor` for each tensor.

    Floating-point parameters are cast to `dtype`. Without `extras`, all but tensors are left out.
    """
    state: dict[str, Any] = {}
    absent = []
    for parameter in reader.manifest.parameters:
        if parameter.frozen and exclude_frozen:
            continue
        if parameter.weights is None:
            absent += parameter.names
            continue
        saved = reader.dtype(parameter.weights)
        can_cast = saved.is_floating_point and saved.itemsize > 1
        lazy = LazyTensor(reader, parameter.weights, dtype if dtype and can_cast else saved)
        state |= dict.fromkeys(parameter.names, lazy)
    if absent:
        warn(f"{reader.folder} was saved without its frozen parameters, such as {absent[0]}.")
    decoder = decoder or Decoder(reader)
    for name, encoded in decoder.entries(reader.manifest.ranks[0].module).items():
        kind = next(iter(encoded), None) if isinstance(encoded, dict) else None
        if kind == "tensor" and isinstance(encoded[kind], str):
            state[name] = LazyTensor(reader, encoded[kind], reader.dtype(encoded[kind]))
        elif kind == "scalar" or extras:
            state[name] = decoder.decode(encoded)
        else:
            warn(f"{name} is left out, because safetensors holds only tensors.")
    return state


def materialize(state: dict[str, Any], progress: Progress | None = None) -> dict[str, Any]:
    """Read every lazy tensor. Tied parameters share one, but buffers that are only equal do not."""
    progress = progress or Progress("Reading weights", sum(map(byte_count, state.values())))
    result, read = dict(state), {}
    for name, value in state.items():
        if isinstance(value, LazyTensor):
            if id(value) not in read:
                read[id(value)] = value.contiguous()
            result[name] = read[id(value)]
            progress.advance(byte_count(value))
    return result


def byte_count(value: Any) -> int:
    is_tensor = isinstance(value, LazyTensor | torch.Tensor)
    return math.prod(value.shape) * value.dtype.itemsize if is_tensor else 0
