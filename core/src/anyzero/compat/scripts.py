"""The small helpers that scripts and clients import from DeepSpeed."""

import logging
import random
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist

from anyzero._torch_private import map_tensors
from anyzero.engine.monitor.log import logger, make_visible
from anyzero.hal.accelerator import get_accelerator

_orig_torch_arange = torch.arange


def add_config_arguments(parser: ArgumentParser) -> ArgumentParser:
    """Add `--deepspeed`, and the `--deepspeed_config` that `initialize(args=...)` reads."""
    group = parser.add_argument_group("anyzero")
    group.add_argument("--deepspeed", action="store_true", help="for the script's own use")
    group.add_argument("--deepspeed_config", help="the config file")
    group.add_argument("--deepscale", action="store_true", help=SUPPRESS)
    group.add_argument("--deepscale_config", help=SUPPRESS)
    return parser


def log_dist(message: str, ranks: Collection[int] | None = None, level: int = logging.INFO) -> None:
    """Log on the given ranks, where -1 is all of them. Without a process group it always logs."""
    if not dist.is_initialized() or {-1, dist.get_rank()} & set(ranks or ()):
        make_visible()
        logger.log(level, "[Rank %d] %s", dist.get_rank() if dist.is_initialized() else 0, message)


def see_memory_usage(message: str, force: bool = False) -> None:
    """With `force`, log rank 0's memory, and start a new peak."""
    if not force or (dist.is_initialized() and dist.get_rank()):
        return
    accelerator = get_accelerator()
    sizes = {
        "allocated": accelerator.memory_allocated(),
        "peak": accelerator.max_memory_allocated(),
        "reserved": accelerator.memory_reserved(),
        "host": psutil.virtual_memory().used,
    }
    figures = ", ".join(f"{name} {size / 2**30:.2f} GiB" for name, size in sizes.items())
    log_dist(f"{message}: {figures}", [0])
    accelerator.reset_peak_memory_stats()


def set_random_seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class RepeatingLoader:
    """An iterator over a loader, which starts it again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader, self._batches = loader, iter(loader)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration:
            self._batches = iter(self.loader)
            return next(self._batches)


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Copies that share nothing, because saving a view saves the whole of its buffer."""
    return map_tensors(lambda tensor: tensor.detach().to(device, copy=True), item)


def move_to_device(
    item: Any, device: Any, criterion_func: Callable[[Any], bool] | None = None
) -> Any:
    is_moved = criterion_func or torch.is_tensor
    return map_tensors(lambda tensor: tensor.to(device) if is_moved(tensor) else tensor, item)


def zero_wrapper_for_fp_tensor_constructor(
    fn: Callable[..., torch.Tensor], target_fp_dtype: torch.dtype, target_device: Any = None
) -> Callable[..., torch.Tensor]:
    """transformers swaps this for its own. `zero.Init` wraps nothing, so it calls neither."""

    def construct(*args: Any, **kwargs: Any) -> torch.Tensor:
        tensor = fn(*args, **kwargs | {"device": kwargs.get("device") or target_device})
        return (
            tensor.to(kwargs.get("dtype") or target_fp_dtype)
            if tensor.is_floating_point()
            else tensor
        )

    return construct
