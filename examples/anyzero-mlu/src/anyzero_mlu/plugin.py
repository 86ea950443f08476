"""The entry point. anyzero may import it on any machine, so it imports nothing heavy."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from anyzero.hal.plugins import Backend, NoDevice, hookimpl

if TYPE_CHECKING:
    from anyzero.hal.accelerator import Accelerator


@hookimpl
def anyzero_backend() -> Backend:
    return Backend(
        name="mlu",
        hal_version=1,
        priority=60,
        count_devices=_count_devices,
        create_accelerator=_create_accelerator,
    )


def _count_devices() -> int:
    if find_spec("torch_mlu") is None:
        raise NoDevice(
            "torch_mlu is not installed. It comes from Cambricon, with the Neuware SDK, "
            "in the release whose version ends with torch's"
        )
    import_module("torch_mlu")  # which gives torch its `mlu` module
    if not (found := int(import_module("torch").mlu.device_count())):
        raise NoDevice(
            "torch_mlu finds no device. Check the driver with cnmon, and that CN_VISIBLE_DEVICES, "
            "MLU_VISIBLE_DEVICES and CUDA_VISIBLE_DEVICES do not hide it"
        )
    return found


def _create_accelerator() -> Accelerator:
    from .accelerator import MluAccelerator

    return MluAccelerator()
