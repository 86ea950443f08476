"""Compute a long sequence a tile at a time, so that only one tile's activations ever exist.

Each tile is an activation checkpoint. They are all in one graph, so autograd adds up a weight's
gradient over the tiles and hands it over once, with every factor that was applied to the loss. That
is why DeepSpeed's `compute_params` is not needed.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from anyzero.engine.activations.region import run_region
from anyzero.errors import ConfigError
from anyzero.hal.accelerator import get_host_accelerator
from anyzero.parallel.splitting import shares

_Function = Callable[..., torch.Tensor]
_Parameters = Iterable[torch.Tensor] | None
_HOLES_BYTES = 64 << 20


class TiledMLP:
    """A function of single tokens, such as an MLP, computed in tiles."""

    @staticmethod
    def apply(
        fn: _Function, self: Any, x: torch.Tensor, shards: int, compute_params: _Parameters = None
    ) -> torch.Tensor:
        """`fn(self, x)`, for an `x` whose last two dimensions are the tokens and their values."""
        length = x.size(-2)
        count = min(_checked(shards), max(length, 1))
        tiles = x.split_with_sizes([len(run) for run in shares(length, count)], -2)
        return torch.cat([_run_tile(fn, self, tile) for tile in tiles], -2)


class TiledFusedLogitsLoss:
    """A model's head and its loss, computed in tiles, so that the whole logits never exist."""

    @staticmethod
    def apply(
        fn: _Function,
        self: Any,
        x: torch.Tensor,
        y: torch.Tensor,
        mask: torch.Tensor | None,
        shards: int,
        compute_params: _Parameters = None,
        output_reduction: str = "mean",
    ) -> torch.Tensor:
        """The mean or the sum, over the tiles, of `fn(self, x, y)`, or of `fn(self, x, y, mask)`.

        The tensors start with the dimensions [samples, length], which a tile has as one.
        """
        tensors = [x, y] if mask is None else [x, y, mask]
        if any(tensor.dim() < 2 or tensor.shape[:2] != x.shape[:2] for tensor in tensors):
            shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
            raise ConfigError(f"x, y and mask must start with [samples, length], but are {shapes}.")
        reduce = _reduction(output_reduction, ("mean", "sum"))
        tiles = [tensor.flatten(0, 1).chunk(_checked(shards)) for tensor in tensors]
        return reduce(torch.stack([_run_tile(fn, self, *t) for t in zip(*tiles, strict=True)]))


def sequence_tiled_compute(
    fn: _Function,
    seqlen: int,
    shards: int,
    kwargs_to_shard: Mapping[str, torch.Tensor],
    kwargs_to_pass: Mapping[str, Any],
    grad_requiring_tensor_key: str | None = None,
    compute_params: _Parameters = None,
    output_unshard_dimension: int = 1,
    output_reduction: str | None = "mean",
) -> torch.Tensor:
    """Call `fn` on each tile of `kwargs_to_shard`, cut along dimension 1, and join the results.

    They are stacked if `output_unshard_dimension` is 0. Every argument gets its gradient.
    """
    reduce = _reduction(output_reduction, ("mean", "sum", None))
    if {tensor.shape[1:2] for tensor in kwargs_to_shard.values()} != {(seqlen,)}:
        shapes = {name: list(tensor.shape) for name, tensor in kwargs_to_shard.items()}
        raise ConfigError(f"seqlen is {seqlen}, which is not dimension 1 of all of {shapes}.")
    step = math.ceil(seqlen / _checked(shards))
    tiles = zip(*(torch.split(x, step, 1) for x in kwargs_to_shard.values()), strict=True)
    outputs = [
        _run_tile(fn, **dict(zip(kwargs_to_shard, tile, strict=True)), **kwargs_to_pass)
        for tile in tiles
    ]
    join = torch.stack if output_unshard_dimension == 0 else torch.cat
    return reduce(join(outputs, output_unshard_dimension))


def _run_tile(function: _Function, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    def compute(*args: Any, **kwargs: Any) -> torch.Tensor:
        inputs = [x for x in (*args, *kwargs.values()) if torch.is_tensor(x)]
        if not torch.compiler.is_compiling() and all(x.is_cpu for x in inputs):
            _heap.trim_if_grown()
        return function(*args, **kwargs)

    output: torch.Tensor = run_region(compute, args, kwargs, on_host=False)
    return output


class _Heap:
    """The host's memory, from which tiles on the CPU come.

    glibc often cannot put a tile's tensors where the last tile's were, and keeps those holes. Left
    alone, they add up to the memory of all the tiles.
    """

    def __init__(self) -> None:
        self._lowest = 0
        """The least memory in use since the last trim."""

    def trim_if_grown(self) -> None:
        host = get_host_accelerator()
        used = host.memory_allocated()
        self._lowest = min(self._lowest, used)
        if used > self._lowest + _HOLES_BYTES:
            host.empty_cache()
            self._lowest = host.memory_allocated()


_heap = _Heap()


def _checked(shards: int) -> int:
    if shards < 1:
        raise ConfigError(f"shards is the number of tiles, so it must be 1 or more, not {shards}.")
    return shards


def _reduction(name: str | None, allowed: tuple[str | None, ...]) -> _Function:
    if name not in allowed:
        raise ConfigError(f"output_reduction must be one of {list(allowed)}, not {name!r}.")
    return {"mean": torch.mean, "sum": torch.sum}[name] if name else lambda output: output
