"""`OnDevice`: build a model on a device, and in a dtype."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# What weights are made with. `with torch.device(...)` would also take `arange` and its kin, and so
# put on the meta device the tables that a model computes, which no checkpoint brings back.
_CONSTRUCTORS = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)


class OnDevice(TorchFunctionMode):
    """A context in which new weights are made on `device`, and in `dtype` if they are floats."""

    def __init__(
        self, dtype: torch.dtype, device: torch.device | str = "meta", enabled: bool = True
    ) -> None:
        super().__init__()
        self.dtype, self.device, self.enabled = dtype, device, enabled

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if self.enabled and func in _CONSTRUCTORS and kwargs.get("out") is None:
            if kwargs.get("device") is None:
                kwargs["device"] = self.device
            if func(*args, **kwargs | {"device": "meta", "pin_memory": False}).is_floating_point():
                kwargs["dtype"] = self.dtype
        return func(*args, **kwargs)
