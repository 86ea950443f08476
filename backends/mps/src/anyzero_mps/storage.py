"""Giving and taking a storage's memory, on a device where `UntypedStorage.resize_` raises."""

from collections.abc import Callable

import torch

from anyzero.errors import warn
from anyzero.hal.accelerator import StoragePool
from anyzero_mps._torch_private import swap_memory


class SwappingPool(StoragePool):
    """A pool that resizes a storage by swapping its memory with a new storage's."""

    def __init__(self, before_freeing: Callable[[], object]) -> None:
        self._before_freeing = before_freeing

    def allocate(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        fresh = torch.empty(nbytes, dtype=torch.uint8, device=storage.device)
        swap_memory(storage, fresh.untyped_storage())

    def free(self, storage: torch.UntypedStorage) -> None:
        self._before_freeing()
        self.discard(storage)

    def discard(self, storage: torch.UntypedStorage) -> None:
        self.allocate(storage, 0)


class KeepingPool(StoragePool):
    """A pool that frees nothing, for a torch that has no way to take an MPS storage's memory."""

    def __init__(self) -> None:
        warn(
            f"torch {torch.__version__} cannot release an MPS buffer that tensors still view, so "
            "every stage holds whole weights and gradients. torch 2.13 can."
        )

    def allocate(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).resize_(nbytes)

    def free(self, storage: torch.UntypedStorage) -> None: ...

    def discard(self, storage: torch.UntypedStorage) -> None: ...
