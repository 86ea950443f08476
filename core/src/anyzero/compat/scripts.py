"""The small helpers that scripts and clients import from DeepSpeed."""

import logging
import math
import random
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import reduce, wraps
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist

from anyzero import comm
from anyzero._torch_private import map_tensors
from anyzero.engine.monitor.log import logger, make_visible
from anyzero.errors import ConfigError
from anyzero.hal.accelerator import Accelerator, get_accelerator
from anyzero.hal.plugins.selection import choose_accelerator
from anyzero.zero import ZeroParamStatus
from anyzero.zero.owners import owner_of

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


def empty_cache() -> None:
    """Give the device's cached memory back, and start a new peak."""
    get_accelerator().empty_cache()
    get_accelerator().reset_peak_memory_stats()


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


def call_to_str(base: str, *args: Any, **kwargs: Any) -> str:
    arguments = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return f"{base}({', '.join(arguments)})"


def is_zero_param(parameter: object) -> bool:
    """Whether it is a stage-3 parameter, whole at this moment or not."""
    return isinstance(parameter, torch.Tensor) and hasattr(parameter, "ds_id")


def get_inactive_params(param_list: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Those that must be gathered before they are read."""
    return [p for p in param_list if getattr(p, "ds_status", None) is ZeroParamStatus.NOT_AVAILABLE]


def is_moe_param(param: torch.Tensor) -> bool:
    """Whether it has the mark that DeepSpeed and Megatron give to one rank's own expert."""
    return not getattr(param, "allreduce", True)


def split_params_into_different_moe_groups_for_optimizer(
    param_groups: dict[str, Any] | Iterable[dict[str, Any]], max_group_size: float = 178956971
) -> list[dict[str, Any]]:
    """The groups as a list. Scripts call it whether or not their model has experts."""
    given = [param_groups] if isinstance(param_groups, dict) else param_groups
    groups = [group | {"params": list(group["params"])} for group in given]
    if any(is_moe_param(parameter) for group in groups for parameter in group["params"]):
        raise ConfigError(
            "A parameter is marked as one rank's own expert, and expert parallelism is not built. "
            "Give every rank all the experts, as ordinary modules."
        )
    return groups


def get_global_norm(norm_list: Iterable[float]) -> float:
    """The 2-norm of a whole from those of its parts, where -1 stands for an overflow."""
    norms = list(map(float, norm_list))
    return math.hypot(*norms) if all(0 <= norm < math.inf for norm in norms) else math.inf


def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float | str = 2,
    mpu: Any = None,
) -> torch.Tensor:
    """Clip by the mean of the ranks' norms, and return that. Every rank must call it."""
    if mpu is not None:
        raise ConfigError("mpu= asks for model parallelism, which is not built.")
    given = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if any(map(owner_of, given)) or not dist.is_initialized():
        # An engine's gradients are the same for every rank, and it follows torch's call.
        return torch.nn.utils.clip_grad_norm_(given, max_norm, float(norm_type))
    gradients = [parameter.grad for parameter in given if parameter.grad is not None]
    device = get_accelerator().current_device_name()
    norms = [torch.linalg.vector_norm(g.float(), float(norm_type)).to(device) for g in gradients]
    each = torch.stack(norms) if norms else torch.zeros(1, device=device)
    norm: torch.Tensor = torch.linalg.vector_norm(each, float(norm_type)) / dist.get_world_size()
    comm.all_reduce(norm)
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for gradient in gradients:
        gradient.mul_(factor.to(gradient.device))
    return norm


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
