"""One batch's sequences, as the ranks of a group share them."""

from dataclasses import dataclass

import torch

from anyzero.parallel.communication import Communicator


@dataclass(frozen=True)
class Slices:
    """The length of each rank's slice. The slices lie end to end, in the order of the ranks."""

    communicator: Communicator
    lengths: tuple[int, ...]

    @property
    def own_length(self) -> int:
        return self.lengths[self.communicator.rank]

    @property
    def whole_length(self) -> int:
        return sum(self.lengths)

    @property
    def start(self) -> int:
        """The place of this rank's first token in the whole sequence."""
        return sum(self.lengths[: self.communicator.rank])

    def cut(self, whole: torch.Tensor, dim: int) -> torch.Tensor:
        """This rank's slice. The rest of `whole` gets no gradient from this rank."""
        return whole.narrow(dim, self.start, self.own_length).contiguous()

    def gather(self, own: torch.Tensor, dim: int) -> torch.Tensor:
        """All the slices, joined. Each gets the sum of the ranks' gradients."""
        if own.dtype is torch.bool:  # which not every library sends
            return self.gather(own.to(torch.uint8), dim).bool()
        return self.communicator.gather(own, dim, self.lengths, sums_gradients=True)
