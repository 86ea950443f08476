"""A linear layer in tiles, so that stage 3 can gather a very large one a piece at a time."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from anyzero.compat.scripts import partition_uniform
from anyzero.errors import ConfigError
from anyzero.zero import GatheredParameters
from anyzero.zero.owners import shape_of


class TiledLinear(nn.Module):
    """A `Linear` whose weight is a grid of smaller layers, `linears[row][column]`.

    The last tile of each row has that row's bias. `kwargs` go to `linear_cls`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        in_splits: int = 1,
        out_splits: int = 1,
        input_is_already_split: bool = False,
        combine_out_splits: bool = True,
        linear_cls: Callable[..., nn.Module] = nn.Linear,
        init_linear: nn.Linear | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        for side, splits, most in ("in", in_splits, in_features), ("out", out_splits, out_features):
            if not 1 <= splits <= most:
                raise ConfigError(
                    f"{side}_splits must be from 1 to {side}_features, {most}, and not {splits}."
                )
        self.in_features, self.out_features, self.use_bias = in_features, out_features, bias
        self.in_splits, self.out_splits = in_splits, out_splits
        self.input_is_already_split = input_is_already_split
        self.combine_out_splits = combine_out_splits
        self.in_parts = partition_uniform(in_features, in_splits)
        self.out_parts = partition_uniform(out_features, out_splits)
        self.linears: Any = nn.ModuleList(
            nn.ModuleList(
                linear_cls(width, height, bias=bias and column == in_splits - 1, **kwargs)
                for column, width in enumerate(_lengths(self.in_parts))
            )
            for height in _lengths(self.out_parts)
        )
        if init_linear is not None:
            self.copy_params_from(init_linear)

    def forward(self, input_: Any) -> Any:
        if self.in_splits == 1:
            inputs = [input_]
        elif self.input_is_already_split:
            inputs = input_
        else:
            # By the input's own width, since a tensor-parallel tile gets only a part of its share.
            sizes = _lengths(partition_uniform(input_.shape[-1], self.in_splits))
            inputs = list(self._split_global_input(input_, sizes))
        if len(inputs) != self.in_splits:
            raise ValueError(f"The input is in {len(inputs)} parts, and not {self.in_splits}.")
        outputs = []
        for out_id, row in enumerate(self.linears):
            total = None
            for in_id, tile in enumerate(row):
                total = self._reduce_local_output(in_id, out_id, total, tile(inputs[in_id]))
            outputs.append(total)
        return self._combine_output_splits(outputs) if self.combine_out_splits else outputs

    @torch.no_grad()
    def copy_params_from(self, other: nn.Linear) -> None:
        """Take a whole layer's weights. If either is sharded, every rank must call it."""
        own = (self.out_features, self.in_features), self.use_bias
        given = tuple(shape_of(other.weight)), other.bias is not None
        if given != own:
            raise ConfigError(f"The shape and the bias of the layer must be {own}, not {given}.")
        with GatheredParameters(other.parameters()):
            for row, (top, bottom) in zip(self.linears, pairwise(self.out_parts), strict=True):
                for tile, (left, right) in zip(row, pairwise(self.in_parts), strict=True):
                    with GatheredParameters(tile.parameters(), modifier_rank=0):
                        tile.weight.copy_(other.weight[top:bottom, left:right])
                        if tile.bias is not None:
                            tile.bias.copy_(other.bias[top:bottom])

    # A subclass overrides these three if its tiles take or give more than a tensor.

    def _split_global_input(self, input: Any, split_sizes: list[int]) -> Sequence[Any]:
        return torch.split(input, split_sizes, dim=-1)

    def _reduce_local_output(self, in_id: int, out_id: int, current_out: Any, new_out: Any) -> Any:
        return new_out if current_out is None else current_out + new_out

    def _combine_output_splits(self, outputs: list[Any]) -> Any:
        return torch.cat(outputs, dim=-1)


class TiledLinearReturnBias(TiledLinear):
    """A `TiledLinear` of layers that return their output and their bias, as Megatron's do."""

    def _reduce_local_output(self, in_id: int, out_id: int, current_out: Any, new_out: Any) -> Any:
        output, bias = new_out  # only a row's last tile has one
        return output if current_out is None else current_out[0] + output, bias

    def _combine_output_splits(self, outputs: list[Any]) -> Any:
        tensors, biases = zip(*outputs, strict=True)
        return torch.cat(tensors, dim=-1), None if biases[0] is None else torch.cat(biases, dim=-1)


def _lengths(bounds: list[int]) -> list[int]:
    return [stop - start for start, stop in pairwise(bounds)]
