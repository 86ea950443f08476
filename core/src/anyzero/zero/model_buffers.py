"""A model's buffers, such as a batch norm's statistics, which are never sharded."""

from collections.abc import Collection, Mapping

import torch
from torch import nn

from anyzero.mesh.mesh import RankGroup
from anyzero.mesh.param_spec import Distribution
from anyzero.mesh.shard_group import ShardGroup
from anyzero.zero.plan.blueprint import Blueprint
from anyzero.zero.transport import Transport


class ModelBuffers:
    """What puts a model's buffers on the device, and makes the ranks' copies of them the same."""

    def __init__(
        self, model: nn.Module, groups: Mapping[Distribution, ShardGroup], transport: Transport
    ) -> None:
        self._model, self._groups, self._transport = model, groups, transport
        self._copies: dict[str, RankGroup] = {}

    def unplaced(self) -> list[tuple[str, torch.Tensor]]:
        """Those that the model has gained since the last `place`."""
        return [(n, b) for n, b in self._model.named_buffers() if n not in self._copies]

    def place(self, blueprint: Blueprint) -> None:
        """Move and cast them all, and give the new ones their first rank's values. Collective."""
        new = dict(self.unplaced())
        self._copies = {
            name: self._groups[blueprint.specs.distribution_of(buffer)].copies
            for name, buffer in self._model.named_buffers()
        }
        for buffer in self._model.buffers():
            buffer.data = buffer.to(self._transport.device, blueprint.dtypes[buffer])
        self.broadcast(only=new)

    @torch.no_grad()
    def broadcast(self, only: Collection[str] | None = None) -> None:
        transport = self._transport
        for name, buffer in self._model.named_buffers():
            if buffer.layout == torch.strided and (only is None or name in only):
                values = buffer.to(transport.device).contiguous()
                transport.broadcast(values, self._copies.get(name, transport.mesh.everyone))
                if values is not buffer:
                    buffer.data = values.to(buffer.device)
