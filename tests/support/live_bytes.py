"""Count the bytes of the tensors that a block of code makes, for as long as each lives."""

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.ranks import wait_for_gloo


class LiveBytes(TorchDispatchMode):
    """It looks after every op, so `peak` includes temporaries."""

    def __init__(self):
        super().__init__()
        self.peak, self._sizes = 0, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = _storages((args, kwargs))
        result = func(*args, **(kwargs or {}))
        self._sizes |= {ref: size for ref, size in _storages(result).items() if ref not in given}
        if self._total() > self.peak:
            wait_for_gloo()
            self.peak = max(self.peak, self._total())
        return result

    def _total(self):
        self._sizes = {ref: size for ref, size in self._sizes.items() if not ref.expired()}
        return sum(self._sizes.values())


class HeldBytes(LiveBytes):
    """It counts a storage at its present size, since an engine frees a flat's by shrinking it."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.is_view:  # these are most of the ops, and take no memory
            return func(*args, **(kwargs or {}))
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _total(self):
        storages = {ref: torch.UntypedStorage._new_with_weak_ptr(ref.cdata) for ref in self._sizes}
        self._sizes = {ref: s.nbytes() for ref, s in storages.items() if s is not None}
        return sum(self._sizes.values())


def _storages(tree):
    leaves = tree_leaves(tree)
    storages = [
        t.untyped_storage() for t in leaves if isinstance(t, torch.Tensor) and not t.is_meta
    ]
    storages += [leaf for leaf in leaves if isinstance(leaf, torch.UntypedStorage)]
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}
