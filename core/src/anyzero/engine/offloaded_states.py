"""Which tensors `offload_states` moves for each kind of state."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from anyzero.optim.optimizer import ShardedOptimizer
from anyzero.zero.model import ShardedModel
from anyzero.zero.offload.parking import State
from anyzero.zero.offload.store import Store
from anyzero.zero.params.buffer import WholeBuffer


def park(
    model: ShardedModel,
    optimizer: ShardedOptimizer | None,
    include: Iterable[State | str] | None,
    device: Any,
    pinned: bool,
) -> None:
    states = sorted(State if include is None else {State(getattr(s, "name", s)) for s in include})
    if (place := getattr(device, "value", str(device))) not in ("cpu", "none"):
        raise ValueError(f"offload_states moves state to 'cpu', not to {place!r}.")
    model.gatherer.release_all()
    model.reducer.reduce_all()
    with model.transport.together(f"offload_states({', '.join(states)})"):
        for flat in model.flats:
            flat.refuse_if_lent()
            flat.settle()
        for state in states if place == "cpu" else ():
            stores = _stores(state, model, optimizer)
            model.parking.park(state, (s for s in stores if isinstance(s, torch.Tensor)), pinned)
        if State.lp_params in states and any(flat.resident for flat in model.flats):
            for module in model.module.modules():
                model.parking.bring_back_before(module, State.lp_params)
        model.pool.clear()
        model.transport.accelerator.empty_cache()


def _stores(
    state: State, model: ShardedModel, optimizer: ShardedOptimizer | None
) -> Iterator[Store]:
    if state is State.optim_states and optimizer:
        yield from optimizer.state_tensors()
    for gradient in model.reducer.gradients if state is State.lp_grads else ():
        yield from (gradient.shard, *_tensors_of(gradient.whole))
    for flat in model.flats if state in (State.lp_params, State.hp_params) else ():
        if (state is State.lp_params) == (flat.master is flat.shard):
            yield from (flat.master, *(optimizer.views_of_master(flat) if optimizer else ()))
        if state is State.lp_params:
            yield from (flat.shard, flat.piece, *_tensors_of(flat.whole))
            yield from flat.parameters if flat.resident else ()


def _tensors_of(buffer: WholeBuffer) -> list[torch.Tensor]:
    return [buffer.tensor, *buffer.views] if buffer.is_allocated else []
