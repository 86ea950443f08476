"""Count the bytes that an engine holds on one rank."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from anyzero.zero.model import ShardedModel
from anyzero.zero.offload.arrays import Array, FileArray, stored
from anyzero.zero.offload.places import Place
from anyzero.zero.params.encoded import EncodedFlat


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """Bytes on this rank. Activations and the model's buffers are not counted."""

    weights: int
    gradients: int
    """With the rounding errors that are fed back into them, if any are."""
    optimizer: int
    """Master weights, where they are apart from the weights, and the optimizer's state."""
    gathered: int
    """Sharded weights that are whole at this moment."""
    scratch: int
    """Gradients waiting to be reduced, and memory kept for reuse."""
    device: int
    host: int
    disk: int
    """These three divide `model_state` by place. On the CPU backend, memory is the device."""

    @property
    def model_state(self) -> int:
        """What the ZeRO paper counts."""
        return self.weights + self.gradients + self.optimizer


def measure(model: ShardedModel, optimizer_state: Iterable[Array]) -> Footprint:
    gradients, device = model.reducer.gradients, model.transport.device
    masters = [flat.master for flat in model.flats if flat.master is not flat.shard]
    weights = _bytes_behind((flat.shard for flat in model.flats), device)
    rounded = (flat for flat in model.flats if flat.resident and flat.plan.rounds.weights)
    weights += _bytes_behind((flat.whole.tensor for flat in rounded), device)
    shards = _bytes_behind((gradient.shard for gradient in gradients), device)
    released = (g.whole for g in gradients if g.keeps_whole and not g.whole.is_allocated)
    shards[Place.DEVICE] += sum(whole.tensor.nbytes for whole in released)  # backward needs them
    shards[Place.DEVICE] += sum(error.nbytes for g in gradients for error in g.errors)
    optimizer = _bytes_behind([*masters, *optimizer_state], device)
    places = weights + shards + optimizer
    unreduced = sum(gradient.whole.nbytes for gradient in gradients if not gradient.keeps_whole)
    coalesced = sum(total.nbytes for gradient in gradients for total in gradient.coalesced.values())
    records = [flat.records for flat in model.flats if isinstance(flat, EncodedFlat)]
    return Footprint(
        weights=weights.total(),
        gradients=shards.total(),
        optimizer=optimizer.total(),
        gathered=sum(flat.whole.nbytes for flat in (*model.flats, *records) if not flat.resident),
        scratch=model.pool.cached_bytes() + unreduced + coalesced,
        device=places[Place.DEVICE],
        host=places[Place.HOST],
        disk=places[Place.DISK],
    )


def _bytes_behind(arrays: Iterable[Array], device: torch.device) -> Counter[Place]:
    totals = Counter[Place]()
    for array in map(stored, arrays):
        if isinstance(array, FileArray):
            totals[Place.DISK] += array.nbytes
        elif isinstance(array, torch.Tensor):
            place = Place.DEVICE if array.device.type == device.type else Place.HOST
            totals[place] += array.untyped_storage().nbytes()
    return totals
