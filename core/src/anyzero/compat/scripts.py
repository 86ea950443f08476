"""The small helpers that scripts and clients import from DeepSpeed."""

import random
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any

import numpy as np
import torch

from anyzero._torch_private import map_tensors
from anyzero.compat.logs import log_dist, see_memory_usage  # noqa: F401  Old pickles look here.
from anyzero.engine.data.loader import ResumableLoader
from anyzero.errors import ConfigError
from anyzero.hal.accelerator import Accelerator, get_accelerator
from anyzero.hal.plugins.selection import choose_accelerator

_orig_torch_arange = torch.arange


def add_config_arguments(parser: ArgumentParser) -> ArgumentParser:
    """Add `--deepspeed`, and the `--deepspeed_config` that `initialize(args=...)` reads."""
    group = parser.add_argument_group("anyzero")
    group.add_argument("--deepspeed", action="store_true", help="for the script's own use")
    group.add_argument("--deepspeed_config", help="the config file")
    group.add_argument("--deepscale", action="store_true", help=SUPPRESS)
    group.add_argument("--deepscale_config", help=SUPPRESS)
    return parser


def empty_cache() -> None:
    """Give the device's cached memory back, and start a new peak."""
    get_accelerator().empty_cache()
    get_accelerator().reset_peak_memory_stats()


def set_accelerator(accel_obj: Accelerator) -> None:
    """Use this accelerator from now on, whatever `DS_ACCELERATOR` says. Call it first of all."""
    if not isinstance(accel_obj, Accelerator) or not hasattr(accel_obj, "device_type"):
        raise ConfigError(
            f"set_accelerator needs an instance of anyzero.accelerator.Accelerator, not "
            f"{accel_obj!r}. A subclass must call super().__init__(device_type, module): see "
            "docs/writing-a-backend.md."
        )
    choose_accelerator(accel_obj)


def required_torch_version(min_version: object = None, max_version: object = None) -> bool:
    """Whether the installed torch lies between the two, which are included."""
    installed = torch.torch_version.TorchVersion(torch.__version__.partition("+")[0])
    is_too_old = min_version is not None and installed < str(min_version)
    is_too_new = max_version is not None and installed > str(max_version)
    return not (is_too_old or is_too_new)


def recursive_getattr(model: Any, module_name: str) -> Any:
    """The attribute at a dotted path, such as `layers.0.mlp`."""
    return reduce(getattr, module_name.split("."), model)


def recursive_setattr(model: Any, module_name: str, module: Any) -> None:
    *parents, name = module_name.split(".")
    setattr(reduce(getattr, parents, model), name, module)


def partition_uniform(num_items: int, num_parts: int) -> list[int]:
    """The bounds of that many parts, from 0 to `num_items`. The first parts take the remainder."""
    size, remainder = divmod(num_items, num_parts)
    return [part * size + min(part, remainder) for part in range(num_parts + 1)]


def set_random_seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class RepeatingLoader:
    """An iterator over a loader, which starts it again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._batches = loader.repeat() if isinstance(loader, ResumableLoader) else iter(loader)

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
