"""DeepSpeed's helpers that measure and clip gradients."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from anyzero import comm
from anyzero.errors import ConfigError
from anyzero.hal.accelerator import get_accelerator
from anyzero.zero.owners import owner_of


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
