"""Count the devices, or say what is missing. torch_npu is imported only where it can be used."""

import os
from contextlib import suppress
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

from anyzero.hal.plugins import NoDevice
from anyzero_npu import visibility


def count_devices() -> int:
    if find_spec("torch_npu") is None:
        raise NoDevice(
            "torch_npu is not installed. Install Huawei's CANN toolkit, and then the release of "
            "torch-npu that has torch's version number"
        )
    with suppress(PackageNotFoundError):  # then its import decides
        _require_matching_torch(version("torch-npu"), version("torch"))
    if found := int(import_module("torch_npu").npu.device_count()):
        return found
    if (listing := os.environ.get(visibility.VARIABLE)) is None:
        raise NoDevice("torch_npu finds no device. Check the Ascend driver with `npu-smi info`")
    raise NoDevice(
        visibility.problem_with(listing)
        or f"torch_npu finds none of the devices in {visibility.VARIABLE}={listing}. "
        "Compare it with `npu-smi info`, or leave it unset"
    )


def _require_matching_torch(adapter: str, torch: str) -> None:
    release, _, build = torch.partition("+")
    if adapter.split(".")[:2] != release.split(".")[:2] or build.startswith(("cu", "rocm", "xpu")):
        raise NoDevice(
            f"torch-npu {adapter} does not work with torch {torch}. "
            "Install the CPU build of torch, and the torch-npu that has its version number"
        )
