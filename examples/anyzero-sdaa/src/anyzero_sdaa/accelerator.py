"""Where Tecorigin's devices differ from one whose module is shaped like `torch.cuda`."""

from importlib import import_module
from typing import Any

from anyzero.hal.accelerator import Accelerator

from . import builders


class SdaaAccelerator(Accelerator):
    """Tecorigin's devices, through `torch_sdaa`."""

    def __init__(self, device_type: str = "sdaa", module: Any = None) -> None:
        self._package = import_module("torch_sdaa")  # which gives torch its `sdaa` module
        super().__init__(device_type, module or import_module("torch").sdaa)

    def collectives_library(self) -> str:
        return "tccl"

    def is_bf16_supported(self) -> bool:
        return bool(self.module.is_bf16_supported())

    def is_fp64_supported(self) -> bool:
        return False

    def total_memory(self, device_index: int | None = None) -> int:
        return int(self.module.get_device_properties(device_index).total_memory)

    def available_memory(self, device_index: int | None = None) -> int:
        if hasattr(self.module, "mem_get_info"):
            return super().available_memory(device_index)
        # An upper bound: only the driver knows what other processes hold.
        return self.total_memory(device_index) - self.memory_reserved(device_index)

    def visible_devices_envs(self) -> list[str]:
        return ["SDAA_VISIBLE_DEVICES"]

    def export_envs(self) -> list[str]:
        return ["TCCL_", "LD_LIBRARY_PATH"]

    def facts(self) -> dict[str, str]:
        return {"torch_sdaa": str(getattr(self._package, "__version__", "it gives no version"))}

    def op_builder_dir(self) -> str:
        return builders.__name__
