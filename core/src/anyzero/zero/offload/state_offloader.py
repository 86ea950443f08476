"""Move tensors to host memory for a while, without changing which objects they are."""

from collections import defaultdict
from collections.abc import Iterable
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from anyzero._torch_private import storage_users
from anyzero.hal.accelerator import Accelerator, StoragePool

_DATA: Any = torch.Tensor.data  # a parameter's own `.data` would count as a possible write


class State(str, Enum):
    """What `offload_states` can move, under DeepSpeed's names."""

    optim_states = "optim_states"
    hp_params = "hp_params"
    lp_params = "lp_params"
    lp_grads = "lp_grads"
    contiguous_grad_buffer = "contiguous_grad_buffer"


class _Offloaded(NamedTuple):
    """A device storage whose bytes are in host memory for now."""

    storage: torch.UntypedStorage
    on_host: torch.Tensor
    aliases: list[tuple[torch.Tensor, torch.Tensor]]
    """Each tensor, with the data that it had on the device."""


class StateOffloader:
    """What moves tensors off the device for `offload_states`, and brings them back."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._offloaded: dict[State, list[_Offloaded]] = {}
        self._hooks = defaultdict[State, list[RemovableHandle]](list)

    @torch.no_grad()
    def offload(self, state: State, tensors: Iterable[torch.Tensor], pinned: bool) -> None:
        """`tensors` must have all that view the same memory and will be used before it is back."""
        by_storage = defaultdict[torch.UntypedStorage, list[torch.Tensor]](list)
        for tensor in dict.fromkeys(tensors):
            if not tensor.is_cpu and tensor.untyped_storage().nbytes():
                by_storage[tensor.untyped_storage()].append(tensor)
        for storage, viewers in by_storage.items():
            on_host = self._host_bytes(storage.nbytes(), pinned)
            offloaded = _Offloaded(
                storage, on_host, [(tensor, _DATA.__get__(tensor)) for tensor in viewers]
            )
            on_host.copy_(_bytes_of(storage))
            for tensor in viewers:
                tensor.data = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
                    on_host.untyped_storage(),
                    tensor.storage_offset(),
                    tensor.shape,
                    tensor.stride(),
                )
            # A graph or a state dict that still views the memory keeps it.
            if storage_users(storage) <= len(viewers) + 1:
                self._pool.discard(storage)
            self._offloaded.setdefault(state, []).append(offloaded)

    def reload_before(self, module: torch.nn.Module, state: State) -> None:
        """Have it reloaded when the module is next called."""
        self._hooks[state].append(module.register_forward_pre_hook(lambda *_: self.reload(state)))

    def reload(self, *states: State) -> None:
        """Bring those states back to the device, or all of them if none is named."""
        for state in states or {*self._offloaded, *self._hooks}:
            while waiting := self._offloaded.get(state):
                self._restore(waiting[-1])
                waiting.pop()  # only now, in case the device had no room
            for hook in self._hooks.pop(state, ()):
                hook.remove()

    def discard(self) -> None:
        """Forget what is still offloaded, which will not be needed again."""
        self._offloaded.clear()

    @cached_property
    def _pool(self) -> StoragePool:
        """Not every device's storages can be resized."""
        return self._accelerator.create_storage_pool()

    def _host_bytes(self, nbytes: int, pinned: bool) -> torch.Tensor:
        if pinned:  # from torch's cache, since to pin anew each time would cost more than it saves
            return self._accelerator.pin_empty(nbytes, dtype=torch.uint8)
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")

    @torch.inference_mode(False)
    def _restore(self, offloaded: _Offloaded) -> None:
        if not offloaded.storage.nbytes():
            self._pool.allocate(offloaded.storage, offloaded.on_host.nbytes)
        _bytes_of(offloaded.storage)[: offloaded.on_host.nbytes].copy_(offloaded.on_host)
        for tensor, data in offloaded.aliases:
            tensor.data = data


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
