"""Where Cambricon's devices differ from one whose module is shaped like `torch.cuda`."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from anyzero.hal.accelerator import Accelerator

from . import builders


class MluAccelerator(Accelerator):
    """Cambricon's devices, through `torch_mlu`."""

    def __init__(self, device_type: str = "mlu", module: Any = None) -> None:
        super().__init__(device_type, module or import_module("torch_mlu.mlu"))

    def collectives_library(self) -> str:
        return "cncl"

    def is_bf16_supported(self) -> bool:
        return bool(self.module.is_bf16_supported())

    def is_fp64_supported(self) -> bool:
        return False

    def graph_class(self) -> Callable[[], Any] | None:
        return getattr(self.module, "MLUGraph", None)

    def range_push(self, msg: str, domain: object = None, category: object = None) -> None:
        super().range_push(msg)
        self.module.cnpx.range_push(msg)

    def range_pop(self, domain: object = None) -> None:
        self.module.cnpx.range_pop()
        super().range_pop()

    def visible_devices_envs(self) -> list[str]:
        return ["CN_VISIBLE_DEVICES", "MLU_VISIBLE_DEVICES"]

    def export_envs(self) -> list[str]:
        return ["CNCL_", "NEUWARE_HOME", "LD_LIBRARY_PATH"]

    def facts(self) -> dict[str, str]:
        return {"torch_mlu": str(import_module("torch_mlu").__version__)}

    def op_builder_dir(self) -> str:
        return builders.__name__
