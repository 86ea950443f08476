"""Let modules move to the device what only they know how to move."""

import torch
from torch import nn

from anyzero._torch_private import applies_to_own_state, apply_to_tensors
from anyzero.zero.owners import owner_of
from anyzero.zero.params.packed import Packed


def move_own_state(model: nn.Module, device: torch.device) -> None:
    """As `model.to(device)`, for a metric's sums or the state of a parameter's subclass.

    Ordinary parameters and buffers stay where they are. The engine moves those itself, one flat at
    a time, so that the whole model need not fit on the device.
    """
    movers = [module for module in model.modules() if _moves_own_state(module)]
    staying = {*model.buffers(), *(p for p in model.parameters() if not _moves_itself(p))}
    moved: set[nn.Module] = set()
    for module in movers:
        if module not in moved:
            apply_to_tensors(module, lambda t: t if t in staying else t.to(device))
            moved.update(module.modules())


def _moves_own_state(module: nn.Module) -> bool:
    return applies_to_own_state(module) or any(map(_moves_itself, module.parameters(recurse=False)))


def _moves_itself(parameter: nn.Parameter) -> bool:
    has_own_way = type(parameter).to is not torch.Tensor.to and not isinstance(parameter, Packed)
    return has_own_way and not owner_of(parameter)
