"""Which tensors `offload_states` moves for each kind of state."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from anyzero.optim.optimizer import ShardedOptimizer
from anyzero.zero.model import ShardedModel
from anyzero.zero.moving import reload_before_forward, weight_arrays
from anyzero.zero.offload.arrays import Array, stored
from anyzero.zero.offload.state_offloader import State
from anyzero.zero.params.buffer import WholeBuffer


def offload_states(
    model: ShardedModel,
    optimizer: ShardedOptimizer | None,
    include: Iterable[State | str] | None,
    device: Any,
    pinned: bool,
) -> None:
    model.follow_changes()
    states = sorted(State if include is None else {State(getattr(s, "name", s)) for s in include})
    if (place := getattr(device, "value", str(device))) not in ("cpu", "none"):
        raise ValueError(f"offload_states moves state to 'cpu', not to {place!r}.")
    model.gatherer.release_all()
    model.reducer.reduce_all()
    with model.transport.together(f"offload_states({', '.join(states)})"):
        for flat in model.flats:
            flat.refuse_if_summoned()
            flat.commit_edits()
        if place == "cpu":
            for state in states:
                arrays = map(stored, _arrays(state, model, optimizer))
                tensors = (array for array in arrays if isinstance(array, torch.Tensor))
                model.offloader.offload(state, tensors, pinned)
        if State.lp_params in states and any(flat.resident for flat in model.flats):
            reload_before_forward(model)
        model.pool.clear()
        model.transport.accelerator.empty_cache()


def reload_states(model: ShardedModel) -> None:
    with model.transport.together("reload_states()"):
        model.offloader.reload()


def _arrays(
    state: State, model: ShardedModel, optimizer: ShardedOptimizer | None
) -> Iterator[Array]:
    if state is State.optim_states and optimizer:
        yield from optimizer.state_tensors()
    if state is State.lp_grads:
        for gradient in model.reducer.gradients:
            yield from (gradient.shard, *_tensors_of(gradient.whole))
    for flat in model.flats:
        # A master that is the shard itself moves with the weights.
        if state is (State.lp_params if flat.master is flat.shard else State.hp_params):
            yield flat.master
            if optimizer:
                yield from optimizer.views_of_master(flat)
        if state is State.lp_params:
            yield from weight_arrays(flat)
            if flat.resident:
                yield from flat.parameters


def _tensors_of(buffer: WholeBuffer) -> list[torch.Tensor]:
    return [buffer.tensor, *buffer.views] if buffer.is_allocated else []
