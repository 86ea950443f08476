"""Where `torch.xpu` differs from `torch.cuda`."""

import os
from collections.abc import Callable, Iterable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch.profiler import itt

from anyzero.errors import warn
from anyzero.hal.accelerator import Accelerator
from anyzero.hal.collectives import Collectives, TorchCollectives
from anyzero.hal.ops import CMakeBuild, OpBuilder
from anyzero_xpu import builders, ipex, visibility

_CCL_ADD_ON = "oneccl_bindings_for_pytorch"


class XpuAccelerator(Accelerator):
    """Intel's GPUs, through `torch.xpu`."""

    def __init__(self, device_type: str = "xpu", module: Any = torch.xpu) -> None:
        super().__init__(device_type, module)
        self._kernels = builders.kernels_for(device_type, module)
        self._default_streams: dict[int, Any] = {}
        ipex.load()  # before any tensor, because it replaces some of torch's operators

    def visible_devices_envs(self) -> list[str]:
        return [visibility.MASK]

    def set_visible_devices_envs(
        self, current_env: MutableMapping[str, str], local_accelerator_ids: Iterable[int | str]
    ) -> None:
        visibility.restrict(current_env, local_accelerator_ids)

    def export_envs(self) -> list[str]:
        return ["CCL_", "FI_", "ONEAPI_", visibility.HIERARCHY]

    def default_stream(self, device_index: int | None = None) -> Any:
        # torch.xpu has no name for it, but it is the current stream of any new thread.
        index = self.current_device() if device_index is None else device_index
        if index not in self._default_streams:
            with ThreadPoolExecutor(1) as thread:
                self._default_streams[index] = thread.submit(self.current_stream, index).result()
        return self._default_streams[index]

    def total_memory(self, device_index: int | None = None) -> int:
        return int(self._properties(device_index).total_memory)

    def available_memory(self, device_index: int | None = None) -> int:
        # The driver's figure counts other processes, but it can be stale.
        at_most = self.total_memory(device_index) - self.memory_reserved(device_index)
        with suppress(RuntimeError, AttributeError):  # integrated GPUs and torch 2.5 have none
            return min(at_most, super().available_memory(device_index))
        return at_most

    def default_generator(self, device_index: int) -> torch.Generator:
        self.module.init()  # until then there are no generators
        return super().default_generator(device_index)

    def is_bf16_supported(self) -> bool:
        # Older torch cannot tell it from emulation.
        return bool(getattr(self._properties(), "has_bfloat16_conversions", True))

    def is_fp16_supported(self) -> bool:
        return bool(self._properties().has_fp16)

    def is_fp64_supported(self) -> bool:
        return bool(self._properties().has_fp64)

    def graph_class(self) -> Callable[[], Any] | None:
        return getattr(self.module, "XPUGraph", None)

    def range_push(self, msg: str, domain: object = None, category: object = None) -> None:
        super().range_push(msg)
        if itt.is_available():
            itt.range_push(msg)

    def range_pop(self, domain: object = None) -> None:
        if itt.is_available():
            itt.range_pop()
        super().range_pop()

    def is_triton_supported(self) -> bool:
        return find_spec("triton") is not None and find_spec("triton.backends.intel") is not None

    def default_bucket_size(self) -> int:
        return 1 << 25

    def default_prefetch_size(self) -> int:
        return 1 << 24

    def collectives_library(self) -> str | None:
        return self._library

    def library_needs_device(self) -> bool:
        return self._library == "xccl"

    def create_collectives(self) -> Collectives:
        if self.communication_backend_name() == "xccl":
            return TorchCollectives(stream_ordered=True)
        return super().create_collectives()

    def facts(self) -> dict[str, str]:
        devices = [self._properties(index) for index in range(self.device_count())]
        drivers = (f"{device.driver_version} ({device.platform_name})" for device in devices)
        compiler = self._kernels.compiler_version()
        return {
            "oneAPI": builders.torch_sycl_release(),
            "driver": ", ".join(dict.fromkeys(drivers)) or "unknown, because there is no device",
            "device hierarchy": os.environ.get(visibility.HIERARCHY) or "FLAT, by default",
            "kernels": f"built by icpx {compiler}" if compiler else "not built",
            "IPEX": ipex.load() or str(ipex.installed_version()),
        }

    def op_builder_dir(self) -> str:
        return builders.__name__

    def create_op_builder(self, class_name: str) -> OpBuilder[Any] | None:
        builder = super().create_op_builder(class_name)
        if isinstance(builder, builders.WithKernels):
            builder.kernels = self._kernels
        return builder

    def build_extension(self) -> CMakeBuild:
        return self._kernels.project()

    @cached_property
    def _library(self) -> str | None:
        if hasattr(dist, "is_xccl_available") and dist.is_xccl_available():
            return "xccl"
        if find_spec(_CCL_ADD_ON) is None:
            return None
        try:
            import_module(_CCL_ADD_ON)  # which registers it
        except (ImportError, OSError, RuntimeError) as error:
            warn(f"Collectives go through host memory, because {_CCL_ADD_ON} raised {error!r}.")
            return None
        return "ccl"

    def _properties(self, device_index: int | None = None) -> Any:
        return self.module.get_device_properties(device_index)
