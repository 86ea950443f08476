"""The private torch names that cutting a model into stages relies on."""

import inspect
import sys
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch import nn, overrides
from torch.utils.checkpoint import checkpoint

_REGIONS = (
    vars(torch.autograd.Function)["apply"].__func__.__code__,
    inspect.unwrap(checkpoint).__code__,
)


def saved_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its own buffers that a `state_dict` has."""
    buffers = module.named_buffers(recurse=False, remove_duplicate=False)
    return {name: b for name, b in buffers if name not in module._non_persistent_buffers_set}


def buffer_slots(module: nn.Module) -> dict[str, Any]:
    """Where it keeps its own buffers. An assignment there runs no hook."""
    return module._buffers


def outside_mode(mode: overrides.TorchFunctionMode) -> AbstractContextManager[Any]:
    """A context in which the mode sees no operation, unless another has been entered inside it."""
    if overrides._get_current_function_mode() is mode:
        return overrides._pop_mode_temporarily()
    return nullcontext()


def enclosing_region() -> FrameType | None:
    """The outermost running call of a checkpoint, or of a custom autograd function."""
    frame: FrameType | None = sys._getframe(1)
    found = None
    while frame:
        if frame.f_code in _REGIONS:
            found = frame
        frame = frame.f_back
    return found
