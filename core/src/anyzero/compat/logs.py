"""DeepSpeed's helpers for logs and profiles."""

import logging
from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

import psutil
import torch
import torch.distributed as dist

from anyzero.engine.monitor.log import logger, make_visible
from anyzero.hal.accelerator import get_accelerator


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


def instrument_w_nvtx(func: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator that shows each call as a named range in a profiler."""

    @wraps(func)
    def in_a_range(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        get_accelerator().range_push(func.__qualname__)
        try:
            return func(*args, **kwargs)
        finally:
            get_accelerator().range_pop()

    return in_a_range


def call_to_str(base: str, *args: Any, **kwargs: Any) -> str:
    arguments = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return f"{base}({', '.join(arguments)})"
