"""What an operation of torch's is, and what it is given."""

import sys
from collections.abc import Iterable
from functools import cache
from types import ModuleType
from typing import Any

import torch

from anyzero._torch_private import version

ABOUT_SHAPE = frozenset("shape size ndim dim ndimension numel nelement __len__".split())
READS_NO_VALUES = ABOUT_SHAPE | frozenset(
    "dtype device layout get_device element_size itemsize is_floating_point is_complex is_cpu "
    "is_cuda is_xpu is_mps is_meta is_nested is_sparse is_quantized is_inference requires_grad "
    "is_leaf grad_fn output_nr untyped_storage _base _version __hash__".split()
)
"""A stand-in answers these as well as the tensor would."""
GIVES_MEMORY = frozenset({"data_ptr", "__dlpack__", "__cuda_array_interface__"})

_PASS_CALLS_ON = ("torch.overrides", "torch._tensor", "anyzero.zero.attributes", __package__)
_PLAIN = frozenset({type(None), bool, int, float, str, slice, torch.dtype, torch.device})
_DEEPEST = 5


def name_of(operation: Any) -> str:
    """A function's or an attribute's. Assigning to `.data` is called `data=`."""
    name: str = getattr(operation, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(operation.__self__, "__name__", "") + ("=" if name == "__set__" else "")
    return name


@cache
def is_random(name: str) -> bool:
    if "dropout" in name or name == "gumbel_softmax":
        return True
    packet = None if name.startswith("_") else getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in getattr(packet, "overloads", list)()]
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


def is_the_engines() -> bool:
    """Whether ZeRO or a checkpoint made the running operation, and not the model's code."""
    frame = sys._getframe(1)
    while (module := frame.f_globals.get("__name__", "")).startswith(_PASS_CALLS_ON):
        assert frame.f_back is not None
        frame = frame.f_back
    return bool(module.startswith(("anyzero.zero.", "anyzero.engine.", "anyzero._torch_private")))


def version_of(tensor: torch.Tensor) -> int:
    """How often it has been changed in place, if torch counts that."""
    return 0 if tensor.is_inference() else version(tensor)


def is_ours(value: object) -> bool:
    """Whether it is anyzero's own, as the state of another kind of parallelism is."""
    return str(type(value).__module__).startswith("anyzero")


def contents(values: Iterable[Any], depth: int = _DEEPEST) -> list[Any]:
    """The tensors among the values, and each list, dict and other object that could hold some."""
    found: list[Any] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif type(value) in _PLAIN or not depth:
            continue
        elif isinstance(value, tuple):
            found += contents(value, depth - 1)
        elif isinstance(value, list | dict):
            items = value.values() if isinstance(value, dict) else value
            found += [value, *contents(items, depth - 1)]
        elif isinstance(value, ModuleType) or callable(value) or is_ours(value):
            found.append(value)
        elif hasattr(value, "__dict__"):
            found += [value, *contents([vars(value)], depth)]
    return found


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    return [value for value in contents(values) if isinstance(value, torch.Tensor)]
