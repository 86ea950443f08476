"""An optimizer's own objects as plain data, so that a checkpoint holds them without a pickle.

GaLore keeps a projector in its state, and torchao a subclass of tensor. Only a class of the
optimizer's own package is packed, and unpacking one sets its attributes and imports nothing.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from anyzero.errors import CheckpointError

_CLASS = "anyzero.class"


def pack(value: Any, optimizer: Optimizer) -> Any:
    kind = type(value)
    if kind in (list, tuple):
        return kind(pack(member, optimizer) for member in value)
    if kind is dict:
        return {key: pack(member, optimizer) for key, member in value.items()}
    name = f"{kind.__module__}:{kind.__name__}"
    if kind in (torch.Tensor, int, float) or _class_named(name, optimizer) is not kind:
        return value
    if is_wrapper_tensor(value):
        inner, context = value.__tensor_flatten__()
        parts = [{key: getattr(value, key) for key in inner}, context, value.shape, value.stride()]
        return {_CLASS: name, "tensor": pack(parts, optimizer)}
    return {_CLASS: name, "attributes": pack(vars(value), optimizer)}


def unpack(value: Any, optimizer: Optimizer) -> Any:
    if type(value) in (list, tuple):
        return type(value)(unpack(member, optimizer) for member in value)
    if type(value) is not dict:
        return value
    value = {key: unpack(member, optimizer) for key, member in value.items()}
    if _CLASS not in value:
        return value
    if (kind := _class_named(value[_CLASS], optimizer)) is None:
        raise CheckpointError(
            f"The saved optimizer state has a {value[_CLASS]}, which is not a class that "
            f"{type(optimizer).__name__}'s package has imported."
        )
    if "tensor" in value:
        return kind.__tensor_unflatten__(*value["tensor"])
    made = object.__new__(kind)
    vars(made).update(value["attributes"])
    return made


def plain_tensors_in(value: Any, optimizer: Optimizer) -> Iterator[torch.Tensor]:
    """Those that hold the memory of a value in the optimizer's state."""
    value = pack(value, optimizer)
    if isinstance(value, torch.Tensor) and not is_wrapper_tensor(value):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from plain_tensors_in(member, optimizer)


def is_wrapper_tensor(value: Any) -> bool:
    """Whether it is a tensor whose values are kept in other tensors, as quantised ones are."""
    return hasattr(value, "__tensor_flatten__")


def _class_named(name: str, optimizer: Optimizer) -> Any:
    """The class, if it is of the optimizer's package and its attributes are all there is to it."""
    module, _, class_name = name.partition(":")
    packages = {kind.__module__.partition(".")[0] for kind in type(optimizer).__mro__}
    if module.partition(".")[0] not in packages - {"anyzero", "torch", "builtins"}:
        return None
    kind: Any = getattr(sys.modules.get(module), "__dict__", {}).get(class_name)
    if not isinstance(kind, type) or kind.__module__ != module:
        return None
    own = {name for base in kind.__mro__[:-1] for name in vars(base)}
    is_plain = not own & {"__new__", "__slots__", "__setstate__", "__del__"}
    return kind if is_plain or is_wrapper_tensor(kind) else None
