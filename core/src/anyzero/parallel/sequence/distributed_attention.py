"""Sequence parallelism for a model of one's own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from anyzero._torch_private import never_compiled
from anyzero.errors import AnyzeroError, ConfigError
from anyzero.parallel.sequence.groups import communicator_of
from anyzero.parallel.sequence.heads import HeadExchange
from anyzero.parallel.sequence.slices import Slices


class DistributedAttention(nn.Module):
    """An attention over the whole sequence, of which each rank of a group has a slice.

    `local_attention` is called with some heads of the whole sequence, in the layout that this was
    called with. Slices may differ in length. The last three arguments have no effect.
    """

    def __init__(
        self,
        local_attention: Callable[..., torch.Tensor],
        sequence_process_group: Any,
        scatter_idx: int = 2,
        gather_idx: int = 0,
        sp_stream: Any = None,
        num_kv_heads: int | None = None,
        validate_shards: bool = False,
    ) -> None:
        super().__init__()
        if scatter_idx != 2 or gather_idx not in (0, 1):
            raise ConfigError(
                "DistributedAttention takes heads in dimension 2, and the sequence in 0 or 1. "
                f"Here scatter_idx is {scatter_idx} and gather_idx is {gather_idx}."
            )
        self.local_attn, self.spg = local_attention, sequence_process_group
        self.scatter_idx, self.gather_idx = scatter_idx, gather_idx

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        batch_dim_idx: int,
        rotary_pos_emb: Sequence[torch.Tensor] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        """The other arguments go to `local_attention`, so a mask is that of the whole sequence.

        So are the cosines and sines of `rotary_pos_emb`, with their first two dimensions swapped.
        """
        if batch_dim_idx not in (0, 1) or not query.dim() == key.dim() == value.dim() == 4:
            raise AnyzeroError(
                "DistributedAttention takes tensors of the shape [batch, length, heads, head size] "
                "with batch_dim_idx=0, or [length, batch, heads, head size] with batch_dim_idx=1."
            )
        exchange, whole = self._to_heads(
            *(x.movedim(batch_dim_idx, 0) for x in (query, key, value))
        )
        # The caller's attention may view its inputs in any way.
        query, key, value = (x.movedim(0, batch_dim_idx).contiguous() for x in whole)
        if rotary_pos_emb is not None:
            cosines, sines = (x.transpose(0, 1) for x in rotary_pos_emb)
            query, key = _rotated(query, cosines, sines), _rotated(key, cosines, sines)
        output = self.local_attn(query, key, value, *args, **kwargs)
        by_head = output.reshape(*query.shape[:3], -1).movedim(batch_dim_idx, 0)
        own = exchange.to_slice(by_head).movedim(0, batch_dim_idx).contiguous()
        return own if output.dim() == 4 else own.flatten(2)

    @never_compiled
    def _to_heads(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> tuple[HeadExchange, Sequence[torch.Tensor]]:
        communicator = communicator_of(self.spg)
        own = [query.size(1), key.size(1), len(query), *query.shape[2:], *value.shape[2:]]
        found = communicator.exchange_numbers(own)
        if any(other[2:] != own[2:] for other in found):
            raise AnyzeroError(
                "The ranks gave DistributedAttention different numbers of samples or heads. Only "
                "the lengths of their slices may differ."
            )
        of_queries, of_keys = (Slices(communicator, tuple(f[i] for f in found)) for i in (0, 1))
        exchange = HeadExchange(of_queries, query.size(2), key.size(2), keeps_groups=True)
        return exchange, exchange.to_heads(query, key, value, of_keys)


def _rotated(x: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> torch.Tensor:
    size = cosines.size(-1)
    first, second = x[..., :size].chunk(2, -1)
    turned = x[..., :size] * cosines + torch.cat([-second, first], -1) * sines
    return torch.cat([turned, x[..., size:]], -1)
