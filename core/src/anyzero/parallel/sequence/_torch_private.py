"""The private torch names that sequence parallelism relies on."""

import torch
from torch.utils._pytree import tree_leaves

__all__ = ["tree_leaves", "without_function_modes"]

without_function_modes = torch._C.DisableTorchFunction
