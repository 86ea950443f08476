"""Where Gaudi differs from a device shaped like `torch.cuda`."""

import os
from collections.abc import Callable, Iterable, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from anyzero.errors import AcceleratorError, ConfigError
from anyzero.hal.accelerator import Accelerator
from anyzero.hal.collectives import Collectives, TorchCollectives
from anyzero_hpu import bridge, builders, cards
from anyzero_hpu.collectives import HcclCollectives


class HpuAccelerator(Accelerator):
    """Intel's Gaudi cards, through their bridge to torch."""

    def __init__(self, device_type: str = "hpu", module: Any = None) -> None:
        super().__init__(device_type, module or import_module("habana_frameworks.torch").hpu)
        self._card: int | None = None
        self._is_lazy = bridge.is_lazy()
        # Lazy mode compiles its own graphs, and hpu_backend serves only eager mode.
        self._compile_backend = "eager" if self._is_lazy else "hpu_backend"

    # To torch, every process's one card is device 0. Indices here tell the host's cards apart.

    def device_name(self, device_index: int | None = None) -> str:
        return self.device_type

    def device_count(self) -> int:
        return cards.count(self.module)

    def current_device(self) -> int:
        return self._card or 0

    def set_device(self, device_index: int) -> None:
        count, ranks = self.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        if ranks > count or not 0 <= device_index < count:
            raise AcceleratorError(
                f"This host shows {count} Gaudi card(s), and card {device_index} was asked for by "
                f"one of {ranks} rank(s). A card cannot be shared: start at most {count}."
            )
        if self._card not in (None, device_index):
            raise AcceleratorError(
                f"This process has Gaudi card {self._card}, and cannot move to {device_index}. "
                "Start one process for each card."
            )
        if not self.module.is_initialized():
            cards.choose(device_index)
        self._card = device_index

    def synchronize(self, device_index: int | None = None) -> None:
        self.module.synchronize()

    def mark_step(self) -> None:
        if self._is_lazy:
            bridge.mark_step()

    def is_thread_safe(self) -> bool:
        """Lazy mode keeps one current stream for all threads."""
        return not self._is_lazy

    def prepare_parameter(self, module: torch.nn.Module, name: str, parameter: Any) -> None:
        bridge.stop_sharing_weight(module, name, parameter)

    def current_stream(self, device_index: int | None = None) -> Any:
        return self.module.current_stream()

    def default_stream(self, device_index: int | None = None) -> Any:
        return self.module.default_stream()

    def default_generator(self, device_index: int) -> torch.Generator:
        generator: torch.Generator = self.module.random.default_generators[0]
        return generator

    def available_memory(self, device_index: int | None = None) -> int:
        if device_index not in (None, self.current_device()):
            raise AcceleratorError("A process can see the free memory of only its own Gaudi card.")
        return super().available_memory()

    def empty_cache(self) -> None:
        """The bridge keeps its whole pool until the process ends."""

    def is_fp16_supported(self) -> bool:
        return bool(self.module.get_device_name() != "GAUDI")  # the first generation

    def is_fp64_supported(self) -> bool:
        return False

    def graph_class(self) -> Callable[[], Any] | None:
        return self.module.HPUGraph if self._is_lazy else None

    def capture_to_graph(
        self, graph: Any, pool: Any = None, stream: Any = None
    ) -> AbstractContextManager[Any]:
        """`pool` has no effect, because the card has only one."""
        return nullcontext() if graph is None else self.module.graph(graph, stream)

    def visible_devices_envs(self) -> list[str]:
        return [cards.VISIBLE]

    def set_visible_devices_envs(
        self, current_env: MutableMapping[str, str], local_accelerator_ids: Iterable[int | str]
    ) -> None:
        listing = ",".join(map(str, local_accelerator_ids))
        if problem := cards.problem_with(listing):
            raise ConfigError(f"{problem}.")
        current_env[cards.VISIBLE] = listing
        current_env.pop(cards.CHOSEN, None)  # or every child would ask for its parent's card

    def export_envs(self) -> list[str]:
        return ["PT_HPU_", "PT_ENABLE_", "HCCL_", "HABANA_LOGS", "GC_KERNEL_PATH"]

    def default_bucket_size(self) -> int:
        return 1 << 25

    def default_prefetch_size(self) -> int:
        return 1 << 24

    def collectives_library(self) -> str:
        return "hccl"

    def create_collectives(self) -> Collectives:
        usual = super().create_collectives()
        return HcclCollectives(self) if isinstance(usual, TorchCollectives) else usual

    def op_builder_dir(self) -> str:
        return builders.__name__

    def facts(self) -> dict[str, str]:
        try:
            release = version("habana-torch-plugin")
        except PackageNotFoundError:
            release = "unknown, because pip did not install it"
        return {
            "habana-torch-plugin": release,
            "driver": str(self.module.get_device_capability()) or "the bridge does not say",
            "mode": "lazy" if self._is_lazy else "eager",
            "module id": os.environ.get(cards.CHOSEN) or "any that is free",
        }
