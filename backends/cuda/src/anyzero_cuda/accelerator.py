"""The interface is shaped like `torch.cuda`, so this mostly adds what only CUDA has."""

from collections.abc import Callable, Iterable, MutableMapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist

from anyzero.errors import AcceleratorError
from anyzero.hal.accelerator import Accelerator
from anyzero.hal.collectives import Collectives, TorchCollectives
from anyzero.hal.ops import CMakeBuild, OpBuilder
from anyzero_cuda import affinity, builders, facts, nvml, visibility
from anyzero_cuda.visibility import is_rocm

_PINNED_FOR_EVERY_DEVICE = 1  # cudaHostRegisterPortable


class CudaAccelerator(Accelerator):
    """NVIDIA's GPUs, and AMD's under ROCm, through `torch.cuda`."""

    def __init__(self, device_type: str = "cuda", module: Any = torch.cuda) -> None:
        super().__init__(device_type, module)
        self._kernels = builders.kernels_for(device_type, module)
        self._bound_near: int | None = None
        self._pinned_on: dict[int, int] = {}

    def set_device(self, device_index: int) -> None:
        super().set_device(device_index)
        # Each helper thread selects the device too, and has inherited its cores already.
        if device_index != self._bound_near and affinity.binding_was_asked_for():
            self._bound_near = device_index
            affinity.bind_near(self._uuid(device_index))

    def visible_devices_envs(self) -> list[str]:
        return visibility.variables()

    def set_visible_devices_envs(
        self, current_env: MutableMapping[str, str], local_accelerator_ids: Iterable[int | str]
    ) -> None:
        visibility.restrict(current_env, local_accelerator_ids)

    def export_envs(self) -> list[str]:
        return ["NCCL_", "TORCH_NCCL_", *(["RCCL_", "HSA_"] if is_rocm() else [])]

    def total_memory(self, device_index: int | None = None) -> int:
        return int(self.module.get_device_properties(device_index).total_memory)

    def available_memory(self, device_index: int | None = None) -> int:
        # To ask CUDA about another rank's GPU would leave a context of hundreds of MB on it.
        if device_index not in (None, self.current_device()) and not is_rocm():
            with suppress(nvml.Unknown):
                free = nvml.free_memory(self._uuid(device_index))
                return min(free, self.total_memory(device_index))
        return super().available_memory(device_index)

    def register_host_memory(self, address: int, num_bytes: int) -> bool:
        runtime = self.module.cudart()
        status = int(runtime.cudaHostRegister(address, num_bytes, _PINNED_FOR_EVERY_DEVICE))
        if status:  # torch blames the next launch for it, so that must not be the caller's
            with suppress(RuntimeError):
                torch.ones(1, device=self.device_type)
        else:
            self._pinned_on[address] = self.current_device()
        return status == 0

    def unregister_host_memory(self, address: int) -> None:
        # Any thread may drop the last reference, and one with no device would open GPU 0.
        with self.module.device(self._pinned_on.pop(address, self.current_device())):
            status = int(self.module.cudart().cudaHostUnregister(address))
        if status:
            raise AcceleratorError(f"Unpinning {address:#x} failed with CUDA error {status}.")

    def default_generator(self, device_index: int) -> torch.Generator:
        self.module.init()  # until then there are no generators
        return super().default_generator(device_index)

    def is_bf16_supported(self) -> bool:
        return bool(self.module.is_bf16_supported(including_emulation=False))

    def graph_class(self) -> Callable[[], Any]:
        graph_class: Callable[[], Any] = self.module.CUDAGraph
        return graph_class

    def range_push(self, msg: str, domain: object = None, category: object = None) -> None:
        super().range_push(msg)
        self.module.nvtx.range_push(msg)

    def range_pop(self, domain: object = None) -> None:
        self.module.nvtx.range_pop()
        super().range_pop()

    def is_triton_supported(self) -> bool:
        is_recent = is_rocm() or self.module.get_device_properties(None).major >= 8
        return is_recent and find_spec("triton") is not None

    def has_grouped_mm(self, dtype: torch.dtype) -> bool:
        if is_rocm() or dtype != torch.bfloat16 or not hasattr(torch.nn.functional, "grouped_mm"):
            return False
        return self.module.get_device_properties(None).major in (9, 10)

    def default_bucket_size(self) -> int:
        return 1 << 25

    def default_prefetch_size(self) -> int:
        return 1 << 24

    def collectives_library(self) -> str | None:
        return "nccl" if dist.is_nccl_available() else None  # torch's name for RCCL too

    def library_needs_device(self) -> bool:
        return True

    def create_collectives(self) -> Collectives:
        if self.communication_backend_name() == "nccl":
            return TorchCollectives(stream_ordered=True)
        return super().create_collectives()

    def facts(self) -> dict[str, str]:
        return facts.gather(self._kernels)

    def op_builder_dir(self) -> str:
        return builders.__name__

    def create_op_builder(self, class_name: str) -> OpBuilder[Any] | None:
        builder = super().create_op_builder(class_name)
        if isinstance(builder, builders.WithKernels):
            builder.kernels = self._kernels
        return builder

    def build_extension(self) -> CMakeBuild | None:
        return None if is_rocm() else self._kernels.project()

    def _uuid(self, device_index: int | None) -> str:
        return str(self.module.get_device_properties(device_index).uuid)
