"""Old names, derived once from the present ones."""

from collections.abc import Callable
from typing import Any

import torch

from anyzero.hal.accelerator.memory import Memory


def _tensor_type(dtype: torch.dtype) -> property:
    def constructor_of(accelerator: Memory) -> Callable[..., torch.Tensor]:
        def construct(*arguments: Any) -> torch.Tensor:
            # As in torch.FloatTensor, integers and sizes are a shape, and anything else is data.
            device = accelerator.current_device_name()
            if all(isinstance(argument, int | torch.Size) for argument in arguments):
                return torch.empty(*arguments or [0], dtype=dtype, device=device)
            (data,) = arguments
            return torch.as_tensor(data, dtype=dtype, device=device)

        return construct

    return property(constructor_of)


class Aliases(Memory):
    BFloat16Tensor = _tensor_type(torch.bfloat16)
    ByteTensor = _tensor_type(torch.uint8)
    DoubleTensor = _tensor_type(torch.float64)
    FloatTensor = _tensor_type(torch.float32)
    HalfTensor = _tensor_type(torch.float16)
    IntTensor = _tensor_type(torch.int32)
    LongTensor = _tensor_type(torch.int64)

    def memory_cached(self, device_index: int | None = None) -> int:
        return self.memory_reserved(device_index)

    def max_memory_cached(self, device_index: int | None = None) -> int:
        return self.max_memory_reserved(device_index)

    def reset_max_memory_allocated(self, device_index: int | None = None) -> None:
        self.reset_peak_memory_stats(device_index)

    def reset_max_memory_cached(self, device_index: int | None = None) -> None:
        self.reset_peak_memory_stats(device_index)

    def amp(self) -> Any:
        return torch.amp
