"""The entry point. It imports nothing heavy."""

from __future__ import annotations

from typing import TYPE_CHECKING

from anyzero.hal.plugins import Backend, hookimpl

if TYPE_CHECKING:
    from anyzero.hal.accelerator import Accelerator


@hookimpl
def anyzero_backend() -> Backend:
    return Backend(
        name="cpu",
        hal_version=1,
        priority=0,
        count_devices=lambda: 1,
        create_accelerator=_create_accelerator,
    )


def _create_accelerator() -> Accelerator:
    from anyzero_cpu.accelerator import CpuAccelerator

    return CpuAccelerator()
