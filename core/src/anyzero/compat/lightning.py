"""For `lightning`: its DeepSpeed strategies, on every backend."""

from typing import Any

from lightning.fabric.strategies.deepspeed import DeepSpeedStrategy as FabricStrategy
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.strategies import DeepSpeedStrategy

from anyzero.compat.strategies import OnAnyBackend, SelectedDevices, through_host_if_needed

__all__ = ["AnyzeroAccelerator", "AnyzeroFabricStrategy", "AnyzeroStrategy"]


class AnyzeroAccelerator(SelectedDevices, Accelerator):
    """The devices of the backend that anyzero selects, for a `Trainer` or for `Fabric`."""


class AnyzeroStrategy(OnAnyBackend, DeepSpeedStrategy):
    """The `Trainer`'s DeepSpeed strategy, on every backend."""

    def setup_environment(self) -> None:
        reset_seed()
        self.set_world_ranks()
        self._join_ranks()


class AnyzeroFabricStrategy(OnAnyBackend, FabricStrategy):
    """`Fabric`'s DeepSpeed strategy, on every backend."""

    def all_reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return through_host_if_needed(super().all_reduce, tensor, *args, **kwargs)

    def setup_environment(self) -> None:
        reset_seed()
        self._set_world_ranks()
        self._join_ranks()
        if not self._config_initialized:
            self._format_config()
            self._config_initialized = True
