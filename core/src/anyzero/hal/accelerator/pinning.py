"""Page-locked host memory. A device that cannot pin gets ordinary host memory."""

from collections.abc import Sequence
from typing import Any

import torch

from anyzero.errors import warn
from anyzero.hal.accelerator.devices import Devices


class Pinning(Devices):
    _has_failed_to_pin = False

    def has_pinned_memory(self) -> bool:
        return True

    def allocate_pinned(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Every pinned tensor comes from here."""
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self.has_pinned_memory())

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return self.has_pinned_memory() and tensor.is_pinned()

    def pin_memory(
        self, tensor: torch.Tensor, make_copy: bool = True, match_shape: bool = True
    ) -> torch.Tensor:
        if not make_copy:
            return self.pin_empty(
                tensor.shape if match_shape else tensor.numel(), dtype=tensor.dtype
            )
        if not self.has_pinned_memory() or self.is_pinned(tensor):
            return tensor
        return self.pin_empty_like(tensor).copy_(tensor)

    def pin_empty(
        self, *size: Any, dtype: torch.dtype, device: torch.device | str = "cpu"
    ) -> torch.Tensor:
        if torch.device(device).type != "cpu":
            raise ValueError(f"Only host memory can be pinned; pass device='cpu', not {device!r}.")
        shape = torch.empty(*size, device="meta").shape
        try:
            return self.allocate_pinned(shape, dtype)
        except RuntimeError as error:
            unpinned = torch.empty(shape, dtype=dtype, device="cpu")
            if not self._has_failed_to_pin:
                self._has_failed_to_pin = True
                warn(f"Host memory could not be pinned, so copies will be slower: {error}")
            return unpinned

    def pin_empty_like(
        self,
        tensor: torch.Tensor,
        device: torch.device | str = "cpu",
        dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        return self.pin_empty(tensor.shape, dtype=dtype or tensor.dtype, device=device)

    def unpin_memory(self, tensor: torch.Tensor) -> None:
        """Nothing to do where pinned memory is unlocked as it is freed."""

    def register_host_memory(self, address: int, num_bytes: int) -> bool:
        """Pin a buffer that already exists, and say whether that was possible."""
        return False

    def unregister_host_memory(self, address: int) -> None: ...

    def pin_memory_alignment(self) -> int:
        """The alignment, in bytes, that `register_host_memory` needs."""
        return 1
