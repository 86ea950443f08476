"""Device memory figures, in bytes."""

from typing import Any

from anyzero.hal.accelerator.devices import Devices
from anyzero.hal.accelerator.storage import StoragePool


class Memory(Devices):
    def memory_allocated(self, device_index: int | None = None) -> int:
        return int(self.module.memory_allocated(device_index))

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        return int(self.module.max_memory_allocated(device_index))

    def memory_reserved(self, device_index: int | None = None) -> int:
        return int(self.module.memory_reserved(device_index))

    def max_memory_reserved(self, device_index: int | None = None) -> int:
        return int(self.module.max_memory_reserved(device_index))

    def reset_peak_memory_stats(self, device_index: int | None = None) -> None:
        self.module.reset_peak_memory_stats(device_index)

    def available_memory(self, device_index: int | None = None) -> int:
        return int(self.module.mem_get_info(device_index)[0])

    def total_memory(self, device_index: int | None = None) -> int:
        return int(self.module.mem_get_info(device_index)[1])

    def memory_stats(self, device_index: int | None = None) -> dict[str, Any]:
        return dict(self.module.memory_stats(device_index))

    def empty_cache(self) -> None:
        self.module.empty_cache()

    def create_storage_pool(self) -> StoragePool:
        """Where one engine's gathered weights and unreduced gradients get their memory."""
        return StoragePool()
