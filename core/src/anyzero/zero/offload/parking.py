"""Move tensors to host memory for a while, without changing which objects they are."""

from collections import defaultdict
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from anyzero._torch_private import storage_users
from anyzero.hal.accelerator import Accelerator
from anyzero.zero.offload.staging import host_memory


class State(str, Enum):
    """What `offload_states` can move, under DeepSpeed's names."""

    optim_states = "optim_states"
    hp_params = "hp_params"
    lp_params = "lp_params"
    lp_grads = "lp_grads"
    contiguous_grad_buffer = "contiguous_grad_buffer"


class _Parked(NamedTuple):
    storage: torch.UntypedStorage
    on_host: torch.Tensor
    aliases: list[tuple[torch.Tensor, torch.Tensor]]
    """Each tensor, with the data that it had on the device."""


class Parking:
    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._parked: dict[State, list[_Parked]] = {}
        self._hooks = defaultdict[State, list[RemovableHandle]](list)

    @torch.no_grad()
    def park(self, state: State, tensors: Iterable[torch.Tensor], pinned: bool) -> None:
        """`tensors` must have all that view the same memory and will be used before it is back."""
        by_storage = defaultdict[torch.UntypedStorage, list[torch.Tensor]](list)
        for tensor in dict.fromkeys(tensors):
            if not tensor.is_cpu and tensor.untyped_storage().nbytes():
                by_storage[tensor.untyped_storage()].append(tensor)
        for storage, viewers in by_storage.items():
            on_host = host_memory(self._accelerator, storage.nbytes(), torch.uint8, pinned)
            parked = _Parked(storage, on_host, [(tensor, tensor.data) for tensor in viewers])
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
                storage.resize_(0)
            self._parked.setdefault(state, []).append(parked)

    def bring_back_before(self, module: torch.nn.Module, state: State) -> None:
        """Have it brought back when the module is next called."""
        self._hooks[state].append(
            module.register_forward_pre_hook(lambda *_: self.bring_back(state))
        )

    def bring_back(self, *states: State) -> None:
        """With no arguments, all of them."""
        for state in states or {*self._parked, *self._hooks}:
            while waiting := self._parked.get(state):
                self._restore(waiting[-1])
                waiting.pop()  # only now, in case the device had no room
            for hook in self._hooks.pop(state, ()):
                hook.remove()

    @torch.inference_mode(False)
    def _restore(self, parked: _Parked) -> None:
        parked.storage.resize_(parked.on_host.nbytes)
        _bytes_of(parked.storage).copy_(parked.on_host)
        for tensor, data in parked.aliases:
            tensor.data = data


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
