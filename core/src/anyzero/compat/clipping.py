"""DeepSpeed's helpers that measure and clip gradients."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from anyzero import comm
from anyzero.engine.initialization.megatron import is_marked
from anyzero.hal.accelerator import get_accelerator
from anyzero.mesh.mpu import groups_of_mpu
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
    """Clip by the mean of the ranks' norms, and return that. Every rank must call it.

    With an `mpu`, a rank's norm is that of its tensor group's whole model.
    """
    given = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if any(map(owner_of, given)) or not dist.is_initialized():
        # An engine's gradients are the same for every rank, and it follows torch's call.
        return torch.nn.utils.clip_grad_norm_(given, max_norm, float(norm_type))
    gradients = [parameter.grad for parameter in given if parameter.grad is not None]
    device = get_accelerator().current_device_name()
    group = None if mpu is None else groups_of_mpu(mpu).get("tp")
    is_first = group is None or group.rank() == 0
    counted = [p.grad for p in given if p.grad is not None and (is_first or is_marked(p))]
    norms = [torch.linalg.vector_norm(g.float(), float(norm_type)).to(device) for g in counted]
    each = torch.stack(norms) if norms else torch.zeros(1, device=device)
    if group is not None:
        own = torch.linalg.vector_norm(each, float(norm_type)).view(1)
        comm.all_gather_into_tensor(each := own.new_empty(group.size()), own, group=group)
    norm: torch.Tensor = torch.linalg.vector_norm(each, float(norm_type)) / dist.get_world_size()
    comm.all_reduce(norm)
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for gradient in gradients:
        gradient.mul_(factor.to(gradient.device))
    return norm
