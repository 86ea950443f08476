"""A sharded model's whole state dict, to and from memory."""

import io
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from anyzero.checkpoint.failures import failing_together
from anyzero.checkpoint.format.tensor_file import memory_of
from anyzero.checkpoint.state.model import ModelState, is_frozen
from anyzero.checkpoint.state.split import SplitLayout
from anyzero.mesh.coordinator import Coordinator
from anyzero.zero.gathered_parameters import GatheredParameters
from anyzero.zero.model import ShardedModel
from anyzero.zero.transport import Transport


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
    others, layout = model.others_to_save(exclude_frozen), SplitLayout(module, sharded)
    if layout.digest:
        others |= _from_their_holders(others, layout, sharded.transport)
    for name, value in others.items():
        if boxes := layout.buffers.get(name):
            value = boxes.join(value)
        if keep:
            is_tensor = isinstance(value, torch.Tensor)
            state[name] = value.detach().to("cpu", copy=True) if is_tensor else value
    return state if keep else None


def _from_their_holders(
    others: Mapping[str, Any], layout: SplitLayout, transport: Transport
) -> dict[str, Any]:
    """On rank 0, the state with no spec of the modules that only other ranks run. Collective."""
    everyone, holders = transport.mesh.everyone, {n: layout.holders_of(n)[0] for n in others}
    own = {
        n: v for n, v in others.items() if n not in layout.buffers and holders[n] == everyone.rank
    }
    pickled = io.BytesIO()
    with failing_together(transport.coordinator):
        if own and everyone.rank:
            torch.save(own, pickled)
    found: dict[str, Any] = {}
    for rank, size in enumerate(transport.coordinator.exchange(pickled.tell())):
        if size and everyone.rank == rank:
            data = torch.frombuffer(pickled.getbuffer(), dtype=torch.uint8)
            transport.send(data.to(transport.device), everyone, 0)
        elif size and everyone.rank == 0:
            data = torch.empty(size, dtype=torch.uint8, device=transport.device)
            transport.receive(data, everyone, rank)
            found |= torch.load(io.BytesIO(memory_of(data)), "cpu", weights_only=False)
    return found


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
    model.make_buffers_writable()
    with GatheredParameters(module.parameters(), modifier_rank=0), failing_together(coordinator):
        values = model.as_state_dict(read_state())
        if custom_load_fn:
            custom_load_fn(src=values, dst=module)
        else:
            module.load_state_dict(values, strict=strict)
