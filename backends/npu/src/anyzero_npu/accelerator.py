"""Where Ascend differs from a device shaped like `torch.cuda`."""

import threading
from collections.abc import Callable, Iterable, MutableMapping
from importlib import import_module
from typing import Any

import torch

from anyzero.errors import AcceleratorError, ConfigError
from anyzero.hal.accelerator import Accelerator
from anyzero_npu import builders, visibility

_ACL_HOST_REG_PINNED = 0x10000000
_PAGE = 4096


class _OpenRanges(threading.local):
    """The profiler ranges that a thread has pushed, and has not yet popped."""

    def __init__(self) -> None:
        self.ids: list[int] = []


class NpuAccelerator(Accelerator):
    """Huawei's Ascend devices, through `torch_npu`."""

    def __init__(self, device_type: str = "npu", module: Any = None) -> None:
        super().__init__(device_type, module or import_module("torch_npu").npu)
        self._ranges = _OpenRanges()
        self._registered: dict[int, int] = {}

    def is_bf16_supported(self) -> bool:
        return bool(self.module.is_bf16_supported())

    def is_fp16_supported(self) -> bool:
        """Where an overflow saturates instead of giving infinity, no loss scaler can see it."""
        return bool(self.module.utils.is_support_inf_nan())

    def is_fp64_supported(self) -> bool:
        """A cast to double succeeds, and gives float32."""
        return False

    def graph_class(self) -> Callable[[], Any] | None:
        return getattr(self.module, "NPUGraph", None)

    # Through range_start and range_end, because older releases have no push and pop.

    def range_push(self, msg: str, domain: object = None, category: object = None) -> None:
        super().range_push(msg)
        self._ranges.ids.append(self.module.mstx.range_start(msg))

    def range_pop(self, domain: object = None) -> None:
        if self._ranges.ids:
            self.module.mstx.range_end(self._ranges.ids.pop())
        super().range_pop()

    def pin_memory_alignment(self) -> int:
        return _PAGE

    def register_host_memory(self, address: int, num_bytes: int) -> bool:
        if not hasattr(self.module, "npurt"):
            return False
        if self.module.npurt().npuHostRegister(address, num_bytes, _ACL_HOST_REG_PINNED):
            return False
        self._registered[address] = num_bytes
        return True

    def unregister_host_memory(self, address: int) -> None:
        if self._registered.pop(address, None) is None:
            return
        if code := self.module.npurt().npuHostUnregister(address):
            raise AcceleratorError(f"Ascend could not unpin host memory: ACL error {code}.")

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        # Not every torch_npu recognises memory that its own allocator did not pin.
        return super().is_pinned(tensor) or any(
            tensor.is_cpu and start <= tensor.data_ptr() < start + size
            for start, size in self._registered.items()
        )

    def visible_devices_envs(self) -> list[str]:
        return [visibility.VARIABLE]

    def set_visible_devices_envs(
        self, current_env: MutableMapping[str, str], local_accelerator_ids: Iterable[int | str]
    ) -> None:
        listing = ",".join(map(str, local_accelerator_ids))
        if listing and (problem := visibility.problem_with(listing)):
            raise ConfigError(f"{problem}.")
        current_env[visibility.VARIABLE] = listing

    def export_envs(self) -> list[str]:
        return ["ASCEND_", "HCCL_", "PYTORCH_NPU_", "TASK_QUEUE_ENABLE", "LD_LIBRARY_PATH"]

    def default_bucket_size(self) -> int:
        return 1 << 25

    def default_prefetch_size(self) -> int:
        return 1 << 24

    def collectives_library(self) -> str:
        return "hccl"

    def op_builder_dir(self) -> str:
        return builders.__name__

    def facts(self) -> dict[str, str]:
        return {
            "torch-npu": str(import_module("torch_npu").__version__),
            "CANN": self._version_of("CANN"),
            "driver": self._version_of("DRIVER"),
            "overflow": "gives infinity" if self.is_fp16_supported() else "saturates, so no fp16",
        }

    def _version_of(self, component: str) -> str:
        if not hasattr(self.module.utils, "get_cann_version"):
            return "unknown, because this torch_npu cannot ask"
        return str(self.module.utils.get_cann_version(component)) or "unknown: CANN does not say"
