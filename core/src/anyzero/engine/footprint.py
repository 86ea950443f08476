"""Count the bytes that an engine holds on one rank."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from anyzero.zero.model import ShardedModel
from anyzero.zero.offload.places import Place
from anyzero.zero.offload.store import FileArray, Store


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """Bytes on this rank. Activations and the model's buffers are not counted."""

    weights: int
    gradients: int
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


def measure(model: ShardedModel, optimizer_state: Iterable[Store]) -> Footprint:
    gradients, device = model.reducer.gradients, model.transport.device
    masters = [flat.master for flat in model.flats if flat.master is not flat.shard]
    weights = _bytes_behind((flat.shard for flat in model.flats), device)
    shards = _bytes_behind((gradient.shard for gradient in gradients), device)
    optimizer = _bytes_behind([*masters, *optimizer_state], device)
    places = weights + shards + optimizer
    return Footprint(
        weights=weights.total(),
        gradients=shards.total(),
        optimizer=optimizer.total(),
        gathered=sum(flat.whole.nbytes for flat in model.flats if not flat.resident),
        scratch=model.pool.cached_bytes()
        + sum(gradient.whole.nbytes for gradient in gradients if not gradient.keeps_whole),
        device=places[Place.DEVICE],
        host=places[Place.HOST],
        disk=places[Place.DISK],
    )


def _bytes_behind(stores: Iterable[Store], device: torch.device) -> Counter[Place]:
    totals = Counter[Place]()
    for store in stores:
        if isinstance(store, FileArray):
            totals[Place.DISK] += store.nbytes
        else:
            place = Place.DEVICE if store.device.type == device.type else Place.HOST
            totals[place] += store.untyped_storage().nbytes()
    return totals
