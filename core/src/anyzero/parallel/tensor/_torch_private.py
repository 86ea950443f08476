"""The private torch names that tensor parallelism relies on."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._pytree import tree_leaves

from anyzero._torch_private import CALL, COMPILED_CALL

__all__ = [
    "bare_copy",
    "parameters_of",
    "set_parameters",
    "tensor_without_values",
    "tree_leaves",
    "without_dispatch_modes",
]

_Tensor = TypeVar("_Tensor", bound=torch.Tensor)


def parameters_of(module: nn.Module) -> Mapping[str, Any]:
    """The table in which the module looks up its own parameters."""
    return module._parameters


def set_parameters(module: nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table


def tensor_without_values(cls: type[_Tensor], shape: Sequence[int], like: torch.Tensor) -> _Tensor:
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)


def bare_copy(
    module: nn.Module, convert: Callable[[str, torch.Tensor], torch.Tensor], prefix: str = ""
) -> nn.Module:
    """A copy with no hooks or wrappers, in evaluation mode. `convert` gives each of its tensors."""
    copy = object.__new__(type(module))
    attributes = vars(copy)
    for name, value in vars(module).items():
        if name.endswith("_hooks"):
            attributes[name] = type(value)()
        elif name in ("_parameters", "_buffers"):
            tensors = value.items()
            attributes[name] = {n: t if t is None else convert(prefix + n, t) for n, t in tensors}
        elif name not in (CALL, COMPILED_CALL, "forward"):
            attributes[name] = value.copy() if type(value) in (list, dict, set) else value
    attributes["training"] = False
    attributes["_modules"] = {
        name: None if child is None else bare_copy(child, convert, f"{prefix}{name}.")
        for name, child in module._modules.items()
    }
    return copy
