"""Remember the results of operations on the meta device, so that a model's blocks cost little.

torch works many shapes out in Python, which takes far longer than making an empty tensor.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

_PLAIN = (int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class MetaResults:
    """A cache for the operations that make one new tensor, and change none."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}

    def call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        key = func, _describe(args), _describe(list(kwargs.items()))
        if known := self._known.get(key):
            shape, strides, dtype = known
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.is_meta and not result.storage_offset():
            given = tensors_in([args, list(kwargs.values())])
            if all(tensor.untyped_storage() is not result.untyped_storage() for tensor in given):
                self._known[key] = result.shape, result.stride(), result.dtype
        return result


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Those that are the value, or are in its lists and tuples."""
    if isinstance(value, list | tuple):
        return [tensor for member in value for tensor in tensors_in(member)]
    return [value] if isinstance(value, torch.Tensor) else []


def _describe(value: Any) -> Hashable:
    """All of an argument that the result's shape can depend on."""
    if isinstance(value, torch.Tensor) and value.is_meta:
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_describe, value))
    if isinstance(value, _PLAIN):
        return type(value).__name__, value
    return object()  # a tensor with values, for one, is like no other
