"""Count the bytes that an engine holds on one rank."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from anyzero.zero.sharded_model import ShardedModel


@dataclass(frozen=True)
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

    @property
    def model_state(self) -> int:
        """What the ZeRO paper counts."""
        return self.weights + self.gradients + self.optimizer


def measure(model: ShardedModel, optimizer_state: Iterable[torch.Tensor]) -> Footprint:
    gradients = model.reducer.gradients
    masters = [flat.master for flat in model.flats if flat.master is not flat.shard]
    return Footprint(
        weights=_bytes_behind(flat.shard for flat in model.flats),
        gradients=_bytes_behind(gradient.shard for gradient in gradients),
        optimizer=_bytes_behind([*masters, *optimizer_state]),
        gathered=sum(flat.whole.nbytes for flat in model.flats if not flat.resident),
        scratch=model.pool.cached_bytes()
        + sum(gradient.whole.nbytes for gradient in gradients if not gradient.keeps_whole),
    )


def _bytes_behind(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)
