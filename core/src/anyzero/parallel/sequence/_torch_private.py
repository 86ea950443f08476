"""The private torch names that sequence parallelism relies on."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch.utils._pytree import tree_leaves

__all__ = ["tree_leaves", "without_function_modes"]

without_function_modes: Callable[[], AbstractContextManager[None]] = torch._C.DisableTorchFunction
