"""For `pytorch_lightning`, whose classes are not those of `lightning`."""

from lightning_fabric.utilities.seed import reset_seed
from pytorch_lightning.accelerators import Accelerator
from pytorch_lightning.strategies import DeepSpeedStrategy

from anyzero.compat.strategies import OnAnyBackend, SelectedDevices

__all__ = ["AnyzeroAccelerator", "AnyzeroStrategy"]


class AnyzeroAccelerator(SelectedDevices, Accelerator):
    """The devices of the backend that anyzero selects."""


class AnyzeroStrategy(OnAnyBackend, DeepSpeedStrategy):
    """Lightning's DeepSpeed strategy, on every backend."""

    def setup_environment(self) -> None:
        reset_seed()
        self.set_world_ranks()
        self._join_ranks()
