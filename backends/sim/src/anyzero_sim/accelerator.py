"""The simulated device behind the accelerator interface."""

from collections.abc import Callable
from typing import Any

from anyzero.hal.accelerator import Accelerator, get_host_accelerator
from anyzero.hal.collectives import Collectives, HostStagedCollectives
from anyzero_sim import findings
from anyzero_sim.collectives import StreamCollectives
from anyzero_sim.device_module import DEVICE_TYPE
from anyzero_sim.registration import register


class SimAccelerator(Accelerator):
    """The simulated devices, which record each misuse that real ones would let pass."""

    def __init__(self) -> None:
        module = register()
        super().__init__(DEVICE_TYPE, module)
        self._capabilities = module.settings.capabilities

    def has_pinned_memory(self) -> bool:
        return "pinning" in self._capabilities

    def is_bf16_supported(self) -> bool:
        return "bf16" in self._capabilities

    def is_fp64_supported(self) -> bool:
        return "fp64" in self._capabilities

    def graph_class(self) -> Callable[[], Any] | None:
        return getattr(self.module, "SimGraph", None)

    def create_collectives(self) -> Collectives:
        host = get_host_accelerator().create_collectives()
        if "collectives" in self._capabilities:
            return StreamCollectives(host)
        return HostStagedCollectives(self, host)

    def op_builder_dir(self) -> str:
        return "anyzero_sim.builders"

    def take_faults(self) -> list[str]:
        return findings.take_faults()
