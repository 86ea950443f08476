"""A tensor that a `ParamSpec` splits between ranks, as the unsplit model has it."""

from dataclasses import dataclass

import torch

from anyzero.mesh.mesh import RankGroup
from anyzero.mesh.param_spec import Box, Split
from anyzero.zero.transport import Transport


@dataclass(frozen=True)
class Boxes:
    """The boxes of one split tensor, of which each rank of `among` has one."""

    split: Split
    among: RankGroup
    transport: Transport

    @property
    def box(self) -> Box:
        """This rank's."""
        return self.split.boxes[self.transport.mesh.rank]

    def own(self, unsplit: torch.Tensor) -> torch.Tensor:
        """A copy of this rank's box of it."""
        return self.box.take(unsplit)

    @torch.no_grad()
    def join(self, own: torch.Tensor) -> torch.Tensor:
        """A new, unsplit tensor from every rank's box. Collective."""
        own = own.to(self.transport.device)
        unsplit = own.new_empty(self.split.shape)
        for source, member in enumerate(self.among.members):
            if (box := self.split.boxes[member]).is_empty:
                continue
            values = own.contiguous() if source == self.among.rank else own.new_empty(box.sizes)
            self.transport.broadcast(values, self.among, source)
            box.put(unsplit, values)
        return unsplit
