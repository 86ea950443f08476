"""Cut a model's parameters and buffers down to this rank's boxes, in place."""

from collections.abc import Mapping

import torch
from torch import nn
from torch.optim import Optimizer

from anyzero.hal.accelerator import get_accelerator
from anyzero.mesh.mesh import Mesh
from anyzero.mesh.param_spec import Box
from anyzero.zero.transport import as_bytes


@torch.no_grad()
def cut_values(
    model: nn.Module, boxes: Mapping[torch.Tensor, Box], mesh: Mesh, optimizer: Optimizer | None
) -> None:
    """Leave each tensor with its box of rank 0's values. Collective."""
    accelerator = get_accelerator()
    collectives = accelerator.create_collectives()
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor in boxes:
            values = tensor.detach().to(accelerator.current_device_name()).contiguous()
            collectives.broadcast(as_bytes(values), 0, mesh.everyone.process_group).wait()
            tensor.data = boxes[tensor].take(values).to(tensor.device)
    collectives.close()
