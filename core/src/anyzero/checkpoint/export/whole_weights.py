"""A sharded model's whole state dict, to and from memory."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from anyzero.checkpoint.failures import failing_together
from anyzero.checkpoint.state.model import ModelState, is_frozen
from anyzero.mesh.coordinator import Coordinator
from anyzero.zero.gathered_parameters import GatheredParameters
from anyzero.zero.model import ShardedModel


def consolidate(
    module: nn.Module, sharded: ShardedModel, exclude_frozen: bool, keep: bool
) -> dict[str, Any] | None:
    """Gather the unsplit model's state dict, in the dtypes that the model computes in. Collective.

    A rank that passes `keep` gets it in host memory. The others only help, and get `None`.
    """
    sharded.commit_edits()
    model = ModelState(module)
    state: dict[str, Any] = {}
    for param, names in model.parameters.items():
        if not (exclude_frozen and is_frozen(param)):
            _, flat, position = param
            values = param.unsplit(flat.assemble(flat.weights_of(position)))
            if keep:
                state |= dict.fromkeys(names, values.to(flat.dtype).cpu())
    split = {b: sharded.boxes[name] for name, b in module.named_buffers() if name in sharded.boxes}
    for name, value in model.others_to_save(exclude_frozen).items():
        if isinstance(value, torch.Tensor):
            value = split[value].join(value) if value in split else value
            value = value.detach().to("cpu", copy=True)
        state[name] = value
    return state if keep else None


@torch.inference_mode(False)
@torch.no_grad()
def load(
    module: nn.Module,
    coordinator: Coordinator,
    read_state: Callable[[], Mapping[str, Any]],
    strict: bool,
    custom_load_fn: Callable[..., Any] | None,
) -> None:
    """Every rank loads into whole parameters, and rank 0's are kept. Collective."""
    model = ModelState(module)
    with GatheredParameters(module.parameters(), modifier_rank=0), failing_together(coordinator):
        model.make_buffers_writable()
        values = model.as_state_dict(read_state())
        if custom_load_fn:
            custom_load_fn(src=values, dst=module)
        else:
            module.load_state_dict(values, strict=strict)
