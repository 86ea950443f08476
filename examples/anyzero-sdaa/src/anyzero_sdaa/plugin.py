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
        name="sdaa",
        hal_version=1,
        priority=60,
        count_devices=_count_devices,
        create_accelerator=_create_accelerator,
    )


def _count_devices() -> int:
    if find_spec("torch_sdaa") is None:
        raise NoDevice(
            "torch_sdaa is not installed. It comes from Tecorigin, with its driver and toolkit"
        )
    import_module("torch_sdaa")  # which gives torch its `sdaa` module
    if not (found := int(import_module("torch").sdaa.device_count())):
        raise NoDevice("torch_sdaa finds no device. Check the driver, and SDAA_VISIBLE_DEVICES")
    return found


def _create_accelerator() -> Accelerator:
    from .accelerator import SdaaAccelerator

    return SdaaAccelerator()
