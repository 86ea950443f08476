"""A parameter that `zero.Init` has sharded by itself, until `initialize` puts it in a flat."""

import itertools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import nn

from anyzero.hal.accelerator import get_host_accelerator
from anyzero.zero import owners as registry
from anyzero.zero.offload import store
from anyzero.zero.offload.store import Store
from anyzero.zero.params import marks, placeholder
from anyzero.zero.transport import Transport

if TYPE_CHECKING:
    from anyzero.zero.init.construction import Construction

_WORTH_RETURNING = 1 << 18  # bytes
_serial_numbers = itertools.count()


class EarlyShard:
    """It starts whole, with no shard. It is a `ParamOwner`."""

    is_sharded = True

    def __init__(
        self,
        parameter: nn.Parameter,
        name: str,
        transport: Transport,
        allocate: Callable[[int, torch.dtype], Store],
        construction: "Construction | None" = None,
    ) -> None:
        self.name, self.transport = name, transport
        self.key = (-1, f"{next(_serial_numbers):012}")
        self.construction = construction
        self.borrowers = 0
        self._parameter = weakref.ref(parameter)
        self._allocate = allocate
        self._shard: Store = torch.empty(0, device="cpu")
        self._shape = parameter.shape
        registry.early_shards[parameter] = self

    @property
    def parameter(self) -> nn.Parameter:
        parameter = self._parameter()
        assert parameter is not None  # only the parameter keeps this alive
        return parameter

    @property
    def shape(self) -> torch.Size:
        return self._shape if placeholder.is_hidden(self.parameter) else self.parameter.shape

    @property
    def is_running(self) -> bool:
        return self.construction is not None

    def gather_if_running(self) -> bool:
        if self.construction:
            self.construction.open(self)
        return self.is_running

    def lend(self) -> None:
        self.show()
        self.borrowers += 1

    def take_back(self) -> bool:
        self.borrowers -= 1
        if not self.borrowers:
            self.hide(self.parameter.device)
        return not self.borrowers

    @torch.no_grad()
    def overwrite(self, values: torch.Tensor) -> None:
        self._keep_part_of(values)
        if not placeholder.is_hidden(self.parameter):
            self.parameter.copy_(values)

    def exact_values(self) -> torch.Tensor:
        if not placeholder.is_hidden(self.parameter):
            return self.parameter.detach().clone()
        transport, shard = self.transport, self._shard
        whole = torch.empty(transport.ranks, len(shard), dtype=shard.dtype, device=transport.device)
        own = store.read_into(whole[transport.rank], shard)
        transport.gather(self.name, whole, own, transport.group).wait()
        # `Module.to` changes only the placeholder's dtype.
        return whole.view(-1)[: self._shape.numel()].view(self._shape).to(self.parameter.dtype)

    @torch.inference_mode(False)
    def show(self) -> None:
        """Collective."""
        if placeholder.is_hidden(self.parameter):
            placeholder.show(self.parameter, self.exact_values().to(self.parameter.device))

    def shard(self) -> None:
        """Keep a part of the values that the whole parameter has on rank 0. Collective."""
        is_large = self.parameter.nbytes >= _WORTH_RETURNING
        self._keep_part_of(self._rank_zeros_values())
        self.hide(self.parameter.device)
        if is_large and store.in_host_memory(self._shard):
            get_host_accelerator().empty_cache()  # the hole among the shards would stay resident

    def _rank_zeros_values(self) -> torch.Tensor:
        values = self.parameter.detach().to(self.transport.device).contiguous()
        self.transport.broadcast(self.name, values, source=0)
        return values

    def hide(self, device: torch.device, dtype: torch.dtype | None = None) -> None:
        parameter = self.parameter
        if dtype and parameter.is_floating_point():
            if dtype != self._shard.dtype:
                values, self._shard = self._shard[:], self._allocate(len(self._shard), dtype)
                store.write(self._shard, 0, values)
        else:
            dtype = parameter.dtype
        placeholder.hide(parameter, torch.empty(0, dtype=dtype, device=device))

    def _keep_part_of(self, values: torch.Tensor) -> None:
        self._shape, rank, ranks = values.shape, self.transport.rank, self.transport.ranks
        length = -(-values.numel() // ranks)
        if (len(self._shard), self._shard.dtype) != (length, values.dtype):
            self._shard = self._allocate(length, values.dtype)
        part = values.reshape(-1)[rank * length : (rank + 1) * length]
        store.write(self._shard, 0, part)
        marks.mark(self.parameter, self._shape, ranks)
