"""A flat whose pieces lie side by side in shared memory, so that it is whole without any copy."""

from typing import TYPE_CHECKING

import torch

from anyzero.comm import SharedBuffer
from anyzero.zero.params import placeholder
from anyzero.zero.params.buffer import MappedBuffer
from anyzero.zero.params.flat import Flat
from anyzero.zero.plan.blueprint import FlatPlan

if TYPE_CHECKING:
    from anyzero.zero.model import ShardedModel


class MappedFlat(Flat):
    """Other ranks may read the piece at any time, except `together`, so only then is it written.

    The model's own edits therefore stay in this rank's view until it settles, as at each step.
    """

    def __init__(self, spec: FlatPlan, model: "ShardedModel", shared: SharedBuffer) -> None:
        self._shared = shared
        whole = MappedBuffer(spec.layout, spec.dtype, model.transport.device, shared)
        super().__init__(spec, model, whole)

    def _keep(self, initial: torch.Tensor) -> torch.Tensor:
        return self._shared.part.view(self.dtype).copy_(initial[self._kept])

    def fetch(self, *, needed: bool = False) -> None:
        self.whole.allocate()

    @torch.no_grad()
    def settle(self) -> None:
        super().settle()
        if self._shared.has_private_writes():
            view = self._view()
            for position, segment in enumerate(self.layout.segments):
                self._store(position, segment.view(view))
            self._shared.drop_private_writes()

    @torch.no_grad()
    def overwrite(self, position: int, values: torch.Tensor) -> None:
        super().overwrite(position, values)
        if self._shared.has_private_writes():  # which would hide the new values
            self.layout.segments[position].view(self._view()).copy_(values)

    @torch.no_grad()
    def _adopt(self, position: int) -> None:
        parameter, view = self.parameters[position], self.whole.views[position]
        if not parameter.is_set_to(view):
            placeholder.show(parameter, view.copy_(parameter.clone()))

    def _view(self) -> torch.Tensor:
        return self._shared.whole().view(self.dtype)
