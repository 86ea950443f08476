"""A checkpoint's model as an ordinary state dict, read when it is needed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from anyzero.checkpoint.export.lazy import Computed, Lazy
from anyzero.checkpoint.format.reader import Reader
from anyzero.checkpoint.format.values import Decoder
from anyzero.checkpoint.progress import Progress
from anyzero.errors import warn


@dataclass(frozen=True)
class LazyTensor(Lazy):
    """A tensor of a checkpoint that is read, and cast to `dtype`, only when it is asked for."""

    reader: Reader
    name: str
    shape: torch.Size
    dtype: torch.dtype

    @staticmethod
    def of(reader: Reader, name: str, dtype: torch.dtype | None = None) -> "LazyTensor":
        saved, shape = reader.dtype(name), reader.manifest.tensors[name].shape
        return LazyTensor(reader, name, torch.Size(shape), cast_of(saved, dtype))

    def read(self, span: slice) -> torch.Tensor:
        values = torch.empty(span.stop - span.start, dtype=self.dtype, device="cpu")
        for start, chunk in self.reader.chunks(self.name, span):
            values[start - span.start :][: len(chunk)] = chunk
        return values

    def contiguous(self) -> torch.Tensor:
        return self.reader.whole(self.name, self.dtype)

    def chunks(self) -> Iterator[torch.Tensor]:
        return (chunk.to(self.dtype) for _, chunk in self.reader.chunks(self.name))


class SavedModel:
    """The tensors of a checkpoint's model, as they were saved, and the names of those left out."""

    def __init__(self, reader: Reader) -> None:
        self.tensors: dict[str, Lazy] = {}
        self.absent: dict[str, list[str]] = {}
        """For each frozen parameter that was left out, all of its names."""
        self.origins: dict[str, str] = {}
        """For every name, the first name of the same tensor."""
        for parameter in reader.manifest.parameters:
            self.origins |= dict.fromkeys(parameter.names, parameter.names[0])
            if parameter.weights is None:
                self.absent |= dict.fromkeys(parameter.names, parameter.names)
            else:
                lazy = LazyTensor.of(reader, parameter.weights)
                self.tensors |= dict.fromkeys(parameter.names, lazy)
        self.parameters = set(self.origins) - _quantised(reader)
        """Those that an export's dtype applies to."""
        self.trained = {n for p in reader.manifest.parameters if not p.frozen for n in p.names}
        for name, value in _other_state(reader, extras=False).items():
            is_lazy = isinstance(value, Lazy)
            self.tensors[name] = (
                value if is_lazy else Computed(value.clone, value.shape, value.dtype)
            )
            self.origins[name] = name


def cast_of(saved: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    """The dtype in which a parameter is exported. Integers and quantised values keep theirs."""
    return wanted if wanted and saved.is_floating_point and saved.itemsize > 1 else saved


def _quantised(reader: Reader) -> set[str]:
    """The names of 4-bit weights, whose codes may lie in a float's bytes, and of their scales."""
    names = {name for parameter in reader.manifest.parameters for name in parameter.names}
    every_name = {*names, *Decoder(reader).entries(reader.manifest.module)}
    scales = {name for name in every_name if name.endswith(("weight.absmax", ".SCB"))}
    return scales | {name.removesuffix(".absmax") for name in scales}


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
    absent, quantised = [], _quantised(reader)
    for parameter in reader.manifest.parameters:
        if parameter.frozen and exclude_frozen:
            continue
        if parameter.weights is None:
            absent += parameter.names
            continue
        cast = None if parameter.names[0] in quantised else dtype
        state |= dict.fromkeys(parameter.names, LazyTensor.of(reader, parameter.weights, cast))
    if absent:
        warn(f"{reader.folder} was saved without its frozen parameters, such as {absent[0]}.")
    return state | _other_state(reader, extras, decoder)


def _other_state(reader: Reader, extras: bool, decoder: Decoder | None = None) -> dict[str, Any]:
    """The buffers, and with `extras` the state that is not a tensor."""
    state: dict[str, Any] = {}
    decoder = decoder or Decoder(reader)
    for name, encoded in decoder.entries(reader.manifest.module).items():
        kind = next(iter(encoded), None) if isinstance(encoded, dict) else None
        if kind == "tensor" and isinstance(encoded[kind], str):
            state[name] = LazyTensor.of(reader, encoded[kind])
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
    is_tensor = isinstance(value, Lazy | torch.Tensor)
    return math.prod(value.shape) * value.dtype.itemsize if is_tensor else 0
