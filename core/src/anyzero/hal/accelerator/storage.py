"""Memory that comes and goes under one storage object."""

import torch


class StoragePool:
    """Gives a storage its memory and takes it back, leaving the tensors that view it intact.

    This one leaves reuse to the device's caching allocator.
    """

    def allocate(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        """Give an empty storage at least `nbytes`, uninitialised."""
        storage.resize_(nbytes)

    def free(self, storage: torch.UntypedStorage) -> None:
        """Leave the storage empty."""
        storage.resize_(0)

    def discard(self, storage: torch.UntypedStorage) -> None:
        """Like `free`, for memory that the pool did not give and should not keep."""
        storage.resize_(0)

    def cached_bytes(self) -> int:
        """What the pool itself keeps for reuse."""
        return 0

    def clear(self) -> None:
        """Let go of what the pool keeps."""
