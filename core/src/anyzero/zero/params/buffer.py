"""A flat buffer that holds memory only while it is needed."""

import mmap

import torch

from anyzero._torch_private import storage_users
from anyzero.hal.accelerator import StoragePool
from anyzero.hal.collectives import SharedBuffer
from anyzero.zero.plan.layout import Layout


class WholeBuffer:
    """A buffer for all of a flat, with a view for each parameter.

    Autograd saves views of the weights that forward used, so backward has to find them in the same
    storage object. That object therefore stays, and only its memory comes and goes.
    """

    def __init__(
        self,
        layout: Layout,
        dtype: torch.dtype,
        device: torch.device,
        pool: StoragePool,
        starts_page: int | None = None,
    ) -> None:
        """The element `starts_page` is put at the start of a page, if the allocator allows."""
        self.dtype, self._starts_page = dtype, starts_page
        self._slack = 0 if starts_page is None else mmap.PAGESIZE
        self.is_allocated = False
        self._layout, self._device, self._pool = layout, device, pool
        self._start_afresh()

    def allocate(self) -> None:
        if not self.is_allocated:
            self._pool.allocate(self.storage, self.tensor.nbytes + self._slack)
            self.is_allocated = True

    @property
    def outside_views(self) -> int:
        return storage_users(self.storage) - self._own_users

    def protect_views(self) -> None:
        """Views are held where we cannot refill them in time, so they keep their memory."""
        self._protects_views = True

    def free(self) -> None:
        if not self.is_allocated:
            return
        if self._protects_views or not self.storage.resizable():  # as after Tensor.numpy()
            self._start_afresh()
        else:
            self._pool.free(self.storage)
            self.is_allocated = False

    def discard(self) -> None:
        """As `free`, but any tensor may have the memory next, since the pool does not keep it.

        The storage always stays the same one, so it keeps its memory if it cannot be resized.
        """
        if self.nbytes and self.storage.resizable():  # it has none while it is offloaded
            self._pool.discard(self.storage)
            self.is_allocated = False

    @property
    def nbytes(self) -> int:
        return self.storage.nbytes()

    @torch.inference_mode(False)
    def _start_afresh(self) -> None:
        """Take a new storage. The old one lives on, unchanged, for as long as anything views it."""
        size, itemsize = self._layout.size, self.dtype.itemsize
        tensor = torch.empty(size + self._slack // itemsize, dtype=self.dtype, device=self._device)
        if self._starts_page is not None:  # large allocations all start equally far into a page
            skipped = -tensor[self._starts_page :].data_ptr() % mmap.PAGESIZE // itemsize
            tensor = tensor[skipped : skipped + size]
        self._view(tensor)
        self._pool.discard(self.storage)
        self.is_allocated = False
        self._protects_views = False

    def _view(self, tensor: torch.Tensor) -> None:
        self.tensor, self.storage = tensor, tensor.untyped_storage()
        self.views = [segment.view(tensor) for segment in self._layout.segments]
        self._own_users = storage_users(self.storage)


class MappedBuffer(WholeBuffer):
    """A whole buffer that maps shared memory, so the views that others keep need no refilling."""

    def __init__(
        self, layout: Layout, dtype: torch.dtype, device: torch.device, shared: SharedBuffer
    ) -> None:
        super().__init__(layout, dtype, device, StoragePool())
        self._shared, self._unbacked = shared, (self.tensor, self.storage, self.views)
        self._map()
        self.free()

    def allocate(self) -> None:
        if not self.is_allocated:
            self.tensor, self.storage, self.views = self._mapped
            if self.storage.data_ptr() != self._address:  # as after Tensor.share_memory_()
                self._map()
            self.is_allocated = True

    def free(self) -> None:
        self.tensor, self.storage, self.views = self._unbacked
        self.is_allocated = False

    @torch.inference_mode(False)
    def _map(self) -> None:
        self._view(self._shared.whole().view(self.dtype))
        self._mapped = self.tensor, self.storage, self.views
        self._address = self.storage.data_ptr()
