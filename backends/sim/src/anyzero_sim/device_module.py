"""`torch.sim`, shaped like `torch.cuda`. A capability that is removed takes its names with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeAlias

import torch

from anyzero_sim import graphs, runtime, streams
from anyzero_sim.settings import Settings

DEVICE_TYPE = "sim"

Device: TypeAlias = torch.device | str | int | None


class DeviceModule(ModuleType):
    """The simulator's module under `torch`, shaped like `torch.cuda`."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(f"torch.{DEVICE_TYPE}")
        self.settings = settings
        self.default_generators: tuple[torch.Generator, ...] = tuple(
            runtime.load().default_generator(torch.device(DEVICE_TYPE, index))
            for index in range(settings.devices)
        )
        for capability, part in (("streams", streams), ("graphs", graphs)):
            if capability in settings.capabilities:
                vars(self).update({name: getattr(part, name) for name in part.__all__})

    current_device = staticmethod(torch.accelerator.current_device_index)
    set_device = staticmethod(torch.accelerator.set_device_index)
    synchronize = staticmethod(torch.accelerator.synchronize)
    empty_cache = staticmethod(torch.accelerator.empty_cache)
    mem_get_info = staticmethod(torch.accelerator.get_memory_info)
    memory_stats = staticmethod(torch.accelerator.memory_stats)
    memory_allocated = staticmethod(torch.accelerator.memory_allocated)
    memory_reserved = staticmethod(torch.accelerator.memory_reserved)
    max_memory_allocated = staticmethod(torch.accelerator.max_memory_allocated)
    max_memory_reserved = staticmethod(torch.accelerator.max_memory_reserved)
    reset_peak_memory_stats = staticmethod(torch.accelerator.reset_peak_memory_stats)

    def is_available(self) -> bool:
        return True

    def is_initialized(self) -> bool:
        return True

    def device_count(self) -> int:
        return self.settings.devices

    def get_device_name(self, device: Device = None) -> str:
        return "anyzero simulated device"

    @contextmanager
    def device(self, device: Device) -> Iterator[None]:
        with torch.accelerator.device_index(self._index(device)):
            yield

    def is_bf16_supported(self, including_emulation: bool = True) -> bool:
        return "bf16" in self.settings.capabilities

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16] if self.is_bf16_supported() else [torch.float16]

    def manual_seed(self, seed: int) -> None:
        self._generator().manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        for generator in self.default_generators:
            generator.manual_seed(seed)

    def initial_seed(self) -> int:
        return self._generator().initial_seed()

    def get_rng_state(self, device: Device = None) -> torch.Tensor:
        return self._generator(device).get_state()

    def set_rng_state(self, new_state: torch.Tensor, device: Device = None) -> None:
        self._generator(device).set_state(new_state)

    def _is_in_bad_fork(self) -> bool:
        """`torch.manual_seed` asks this before it seeds a device."""
        return False

    def _generator(self, device: Device = None) -> torch.Generator:
        return self.default_generators[self._index(device)]

    def _index(self, device: Device) -> int:
        index: Any = (
            torch.device(device).index if isinstance(device, str | torch.device) else device
        )
        return self.current_device() if index is None else int(index)
