"""State that each rank has its own of, such as the rounding errors that it feeds back.

It means something only to the same rank of the same mesh, with the same flats. Any other job
starts without it, as a new run does.
"""

from collections.abc import Iterator

import torch

from anyzero.checkpoint.format.manifest import checksum
from anyzero.checkpoint.format.ranges import TensorRange
from anyzero.checkpoint.format.reader import Reader
from anyzero.checkpoint.state.model import plain_name
from anyzero.zero.model import ShardedModel


class PerRankState:
    """This rank's tensors, under names that only a job with the same layout looks for."""

    def __init__(self, sharded: ShardedModel) -> None:
        self._tensors = dict(_fed_back_errors(sharded))

    def ranges(self) -> list[TensorRange]:
        return [TensorRange.whole(name, tensor) for name, tensor in self._tensors.items()]

    def stored_in(self, reader: Reader) -> dict[str, torch.Tensor]:
        """Those for which the checkpoint has values."""
        stored = reader.manifest.tensors
        return {
            name: tensor
            for name, tensor in self._tensors.items()
            if name in stored
            and (stored[name].shape, reader.dtype(name)) == ([*tensor.shape], tensor.dtype)
        }

    def load(self, reader: Reader | None) -> None:
        """Those that the checkpoint lacks become zeros, as all do if there is none."""
        stored = self.stored_in(reader) if reader else {}
        for name, tensor in self._tensors.items():
            if reader and name in stored:
                for start, chunk in reader.chunks(name):
                    tensor[start : start + len(chunk)].copy_(chunk)
            else:
                tensor.zero_()


def _fed_back_errors(sharded: ShardedModel) -> Iterator[tuple[str, torch.Tensor]]:
    mesh = sharded.transport.mesh
    for gradient in (gradient for gradient in sharded.reducer.gradients if gradient.errors):
        flat = gradient.flat
        places = [(plain_name(s.name), s.start, s.stop) for s in flat.layout.segments]
        # A 1-bit optimizer's errors are not those of gradients, which the plan would round.
        kind = sharded.policy.config.zero_optimization.stage, flat.plan.rounds.gradients
        layout = checksum(f"{mesh.shape} {flat.group.within.size} {kind} {places}".encode())
        for hop, error in enumerate(gradient.errors):
            name = f"optimizer/rank{mesh.rank}/{layout}/error{hop}"
            yield from ((name, error.records), (f"{name}/age", error.age))
