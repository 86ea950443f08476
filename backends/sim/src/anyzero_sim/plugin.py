"""The entry point. The device reaches torch only when this backend is selected."""

from __future__ import annotations

from typing import TYPE_CHECKING

from anyzero.hal.plugins import Backend, hookimpl
from anyzero_sim.settings import count_devices

if TYPE_CHECKING:
    from anyzero_sim.accelerator import SimAccelerator


@hookimpl
def anyzero_backend() -> Backend:
    return Backend(
        name="sim",
        hal_version=1,
        priority=None,
        count_devices=count_devices,
        create_accelerator=_switch_on,
    )


def _switch_on() -> SimAccelerator:
    from anyzero_sim.accelerator import SimAccelerator

    return SimAccelerator()
