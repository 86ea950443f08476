"""The entry point. It imports torch only if that was built for XPU, and never imports IPEX."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from anyzero.hal.plugins import Backend, NoDevice, hookimpl, torch_build
from anyzero_xpu import visibility

if TYPE_CHECKING:
    from anyzero.hal.accelerator import Accelerator


@hookimpl
def anyzero_backend() -> Backend:
    return Backend(
        name="xpu",
        hal_version=1,
        priority=40,
        count_devices=count_devices,
        create_accelerator=_create_accelerator,
    )


def count_devices() -> int:
    build = torch_build()
    # torch 2.5 has no version.xpu. Its own build is +xpu, and the one for IPEX is +cxx11.abi.
    if not build.get("xpu", build["__version__"].endswith(("+xpu", "+cxx11.abi"))):
        raise NoDevice(
            f"torch {build['__version__']} was not built for XPU; "
            "install its +xpu build, as pytorch.org describes"
        )
    import torch

    if devices := torch.xpu.device_count():
        return int(devices)
    if mask := os.environ.get(visibility.MASK):
        raise NoDevice(
            f"no Intel GPU is visible with {visibility.MASK}={mask!r}; "
            "unset that, or check that xpu-smi lists the devices that it names"
        )
    raise NoDevice(
        "torch finds no Intel GPU; install the Level Zero driver, and check that you may open "
        "/dev/dri/renderD*, which usually takes the render group"
    )


def _create_accelerator() -> Accelerator:
    from anyzero_xpu.accelerator import XpuAccelerator

    return XpuAccelerator()
