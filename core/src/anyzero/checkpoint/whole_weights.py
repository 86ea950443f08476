"""A sharded model's whole state dict, to and from memory."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from anyzero.checkpoint.model_state import ModelState, is_frozen
from anyzero.checkpoint.team import Team
from anyzero.zero.access import GatheredParameters
from anyzero.zero.model import ShardedModel


def consolidate(
    module: nn.Module, sharded: ShardedModel, exclude_frozen: bool
) -> dict[str, Any] | None:
    """On rank 0's host, in the dtypes that the model computes in. Collective."""
    sharded.settle()
    model, is_first = ModelState(module), sharded.transport.rank == 0
    state: dict[str, Any] = {}
    for placement, names in model.parameters.items():
        if not (exclude_frozen and is_frozen(placement)):
            _, flat, position = placement
            values = flat.assemble(flat.weights_of(position))
            if is_first:
                state |= dict.fromkeys(names, values.to(flat.dtype).cpu())
    for name, value in model.others.items():
        is_tensor = isinstance(value, torch.Tensor)
        state[name] = value.detach().to("cpu", copy=True) if is_tensor else value
    return state if is_first else None


@torch.inference_mode(False)
@torch.no_grad()
def load(
    module: nn.Module,
    team: Team,
    state: Callable[[], Mapping[str, Any]],
    strict: bool,
    custom_load_fn: Callable[..., Any] | None,
) -> None:
    """Every rank loads into whole parameters, and rank 0's are kept. Collective."""

    def load_here() -> None:
        model.make_buffers_writable()
        values = model.as_state_dict(state())
        if custom_load_fn:
            custom_load_fn(src=values, dst=module)
        else:
            module.load_state_dict(values, strict=strict)

    model = ModelState(module)
    with GatheredParameters(module.parameters(), modifier_rank=0):
        team.each(load_here)
