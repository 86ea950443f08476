"""The entry point. It imports torch only if that was built for CUDA or ROCm."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from anyzero.hal.plugins import Backend, NoDevice, hookimpl, torch_build
from anyzero_cuda import visibility

if TYPE_CHECKING:
    from anyzero.hal.accelerator import Accelerator


@hookimpl
def anyzero_backend() -> Backend:
    return Backend(
        name="cuda",
        hal_version=1,
        priority=50,
        count_devices=count_devices,
        create_accelerator=_create_accelerator,
    )


def count_devices() -> int:
    build = torch_build()
    if not (build.get("cuda") or build.get("hip")):
        raise NoDevice(
            f"torch {build['__version__']} was built for neither CUDA nor ROCm; "
            "install such a build, as pytorch.org describes"
        )
    import torch

    if devices := torch.cuda.device_count():  # unlike is_available, it leaves forking safe
        return devices
    is_rocm = bool(build.get("hip"))
    check = f"check that {'amd-smi' if is_rocm else 'nvidia-smi'} lists"
    if settings := [f"{v}={os.environ[v]!r}" for v in visibility.variables() if v in os.environ]:
        raise NoDevice(
            f"no GPU is visible with {' and '.join(settings)}; "
            f"unset that, or {check} each device that it names, once"
        )
    raise NoDevice(f"torch finds no GPU; {check} one, and install the driver if it does not")


def _create_accelerator() -> Accelerator:
    from anyzero_cuda.accelerator import CudaAccelerator

    return CudaAccelerator()
