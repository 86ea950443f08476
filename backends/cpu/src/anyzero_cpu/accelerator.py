"""Where the CPU differs from a GPU."""

import torch

from anyzero.hal.accelerator import Accelerator, StoragePool
from anyzero.hal.collectives import Collectives
from anyzero.hal.ops import CMakeBuild
from anyzero_cpu import builders, facts, host
from anyzero_cpu.collectives import SharedMemoryCollectives
from anyzero_cpu.device_module import HostModule
from anyzero_cpu.storage import RecyclingPool


class CpuAccelerator(Accelerator):
    """The host's cores and memory, as one device that all local ranks share."""

    def __init__(self) -> None:
        super().__init__("cpu", HostModule())

    def device_name(self, device_index: int | None = None) -> str:
        return "cpu"

    def default_generator(self, device_index: int) -> torch.Generator:
        return torch.default_generator

    def is_synchronized_device(self) -> bool:
        return True

    def has_pinned_memory(self) -> bool:
        return False

    def preferred_dtype(self) -> torch.dtype:
        return torch.bfloat16 if host.has_bf16_instructions() else torch.float32

    def create_storage_pool(self) -> StoragePool:
        return RecyclingPool()

    def create_collectives(self) -> Collectives:
        return SharedMemoryCollectives()

    def device_model(self, device_index: int) -> str:
        return facts.processor()

    def facts(self) -> dict[str, str]:
        return facts.gather()

    def op_builder_dir(self) -> str:
        return builders.__name__

    def build_extension(self) -> CMakeBuild:
        return CMakeBuild.of_backend("cpu")
