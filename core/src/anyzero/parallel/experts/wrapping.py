"""Put a function around one module's method, leaving the module's class as it is."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from torch import nn


def wrap(module: nn.Module, around: Callable[..., Any], method: str = "forward") -> None:
    """`around` gets the method as it was, and then the arguments. The signature stays."""
    inner = getattr(module, method)
    vars(module)[method] = update_wrapper(partial(around, inner), inner)
