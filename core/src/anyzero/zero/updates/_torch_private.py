"""The private torch names that tell who else may be using a parameter."""

from collections.abc import Callable

import torch


def tensor_users(tensor: torch.Tensor) -> int:
    """It rises by one for each C++ object that has the tensor itself, such as a traced module."""
    return int(tensor._use_count())  # type: ignore[attr-defined]


def before_compiling(callback: Callable[..., None]) -> None:
    """Call it whenever `torch.compile` is about to trace, until the compiler is next reset."""
    from torch._dynamo.callback import callback_handler

    if callback not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(callback)
