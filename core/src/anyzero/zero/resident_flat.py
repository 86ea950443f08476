"""A flat whose weights stay whole: any below stage 3, and the small parameters' at stage 3."""

import torch

from anyzero.zero.params.flat import Flat


class ResidentFlat(Flat):
    def _keep(self, initial: torch.Tensor) -> torch.Tensor:
        self.whole.allocate()
        return self.whole.tensor.copy_(initial)[self._kept]

    def fetch(self, *, needed: bool = False) -> None: ...

    def publish(self) -> None:
        if not self.owns_all:
            super().publish()
            self.await_arrival()
            whole, within = self.whole.tensor, self._transport.grid.within
            self._arrival = self._transport.gather(self.name, whole, whole[self._kept], within)
