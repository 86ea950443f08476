"""Where an Apple GPU differs from a device shaped like `torch.cuda`."""

import platform
from typing import Any

import torch

from anyzero.hal.accelerator import Accelerator, StoragePool, get_host_accelerator
from anyzero_mps import _torch_private, builders
from anyzero_mps.peaks import Peaks
from anyzero_mps.storage import KeepingPool, SwappingPool


class MpsAccelerator(Accelerator):
    """Apple's GPU, through `torch.mps`."""

    def __init__(self, device_type: str = "mps", module: Any = None) -> None:
        super().__init__(device_type, module or torch.mps)
        self._peaks = Peaks(self.module)

    def ranks_can_share_device(self) -> bool:
        return True

    def set_device(self, device_index: int) -> None:
        """Every rank gets the only GPU."""

    def current_device(self) -> int:
        return 0

    def synchronize(self, device_index: int | None = None) -> None:
        self.module.synchronize()

    def mark_step(self) -> None:
        self._peaks.sample()

    def is_thread_safe(self) -> bool:
        """torch's one Metal command buffer aborts the process when two threads use it."""
        return False

    def manual_seed_all(self, seed: int) -> None:
        self.manual_seed(seed)

    def initial_seed(self) -> int:
        return self.default_generator(0).initial_seed()

    def default_generator(self, device_index: int) -> torch.Generator:
        return _torch_private.default_generator(self.module)

    def memory_allocated(self, device_index: int | None = None) -> int:
        return self._peaks.sample()[0]

    def memory_reserved(self, device_index: int | None = None) -> int:
        return self._peaks.sample()[1]

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        return self._peaks.highest()[0]

    def max_memory_reserved(self, device_index: int | None = None) -> int:
        return self._peaks.highest()[1]

    def reset_peak_memory_stats(self, device_index: int | None = None) -> None:
        self._peaks.reset()

    def memory_stats(self, device_index: int | None = None) -> dict[str, Any]:
        return {
            "allocated_bytes.all.current": self.memory_allocated(),
            "allocated_bytes.all.peak": self.max_memory_allocated(),
            "reserved_bytes.all.current": self.memory_reserved(),
            "reserved_bytes.all.peak": self.max_memory_reserved(),
        }

    def total_memory(self, device_index: int | None = None) -> int:
        return int(self.module.recommended_max_memory())

    def available_memory(self, device_index: int | None = None) -> int:
        """Memory is unified, so what the host and other processes use is lost to the GPU."""
        unclaimed = max(0, self.total_memory() - self.memory_reserved())
        return min(unclaimed, get_host_accelerator().available_memory())

    def create_storage_pool(self) -> StoragePool:
        if _torch_private.can_swap_memory():
            return SwappingPool(before_freeing=self._peaks.sample)
        return KeepingPool()

    def has_pinned_memory(self) -> bool:
        return False

    def is_bf16_supported(self) -> bool:
        return bool(torch.backends.mps.is_macos_or_newer(14, 0))

    def is_fp64_supported(self) -> bool:
        return False

    def export_envs(self) -> list[str]:
        return ["PYTORCH_MPS_", "PYTORCH_ENABLE_MPS_"]

    def collectives_library(self) -> None:
        """torch maps MPS to gloo, which cannot read its tensors."""

    def op_builder_dir(self) -> str:
        return builders.__name__

    def device_model(self, device_index: int) -> str:
        ask_metal = getattr(torch.backends.mps, "get_name", None)
        return str(ask_metal()) if ask_metal else "Apple GPU"

    def facts(self) -> dict[str, str]:
        can_release = _torch_private.can_swap_memory()
        return {
            "macOS": platform.mac_ver()[0] or "unknown, because the system does not say",
            "peak memory": "exact" if self._peaks.are_exact() else "sampled, so it may be low",
            "releases gathered weights": "yes" if can_release else "no; that needs a newer torch",
        }
