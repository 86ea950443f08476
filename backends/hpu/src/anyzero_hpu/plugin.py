"""The entry point. It imports nothing heavy."""

from __future__ import annotations

from typing import TYPE_CHECKING

from anyzero.hal.plugins import Backend, hookimpl
from anyzero_hpu.probe import count_devices

if TYPE_CHECKING:
    from anyzero.hal.accelerator import Accelerator


@hookimpl
def anyzero_backend() -> Backend:
    return Backend(
        name="hpu",
        hal_version=1,
        priority=60,
        count_devices=count_devices,
        create_accelerator=_create_accelerator,
    )


def _create_accelerator() -> Accelerator:
    from anyzero_hpu.accelerator import HpuAccelerator

    return HpuAccelerator()
