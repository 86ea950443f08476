"""The host, presented as a device module like `torch.cuda`."""

import resource
import sys

import psutil
import torch

from anyzero_cpu import heap, host


class HostModule:
    """One device that all local ranks share. Its memory figures are the process's resident set."""

    def __init__(self) -> None:
        self._peak = 0
        self.reset_peak_memory_stats()

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def set_device(self, device: object) -> None: ...

    def synchronize(self, device: object = None) -> None: ...

    def empty_cache(self) -> None:
        heap.give_back_free_memory()

    def manual_seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def initial_seed(self) -> int:
        return torch.initial_seed()

    def get_rng_state(self, device: object = None) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: torch.Tensor, device: object = None) -> None:
        torch.set_rng_state(state)

    def memory_allocated(self, device: object = None) -> int:
        resident: int = psutil.Process().memory_info().rss
        self._peak = max(self._peak, resident)
        return resident

    def max_memory_allocated(self, device: object = None) -> int:
        # The kernel's own peak is not ours to reset, so it counts only once it has moved.
        self.memory_allocated()
        if (lifetime_peak := _lifetime_peak()) > self._lifetime_peak_at_reset:
            self._peak = max(self._peak, lifetime_peak)
        return self._peak

    memory_reserved = memory_allocated
    max_memory_reserved = max_memory_allocated

    def reset_peak_memory_stats(self, device: object = None) -> None:
        self._peak, self._lifetime_peak_at_reset = 0, _lifetime_peak()

    def memory_stats(self, device: object = None) -> dict[str, int]:
        figures = {"current": self.memory_allocated(), "peak": self.max_memory_allocated()}
        return {
            f"{kind}_bytes.all.{moment}": amount
            for kind in ("allocated", "reserved")
            for moment, amount in figures.items()
        }

    def mem_get_info(self, device: object = None) -> tuple[int, int]:
        return host.available_memory(), host.total_memory()


def _lifetime_peak() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
