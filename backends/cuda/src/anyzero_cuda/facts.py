"""What this backend tells `anyzero report`."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from anyzero.hal.ops import PointerKernels
from anyzero_cuda import affinity, nvml
from anyzero_cuda.visibility import is_rocm


def gather(kernels: PointerKernels) -> dict[str, str]:
    module = kernels.device_module
    devices = [module.get_device_properties(index) for index in range(module.device_count())]
    library = ".".join(map(str, module.nccl.version())) if dist.is_nccl_available() else "none"
    if is_rocm():
        architectures = _distinct([device.gcnArchName for device in devices])
        return {"ROCm": str(torch.version.hip), "RCCL": library, "architecture": architectures}
    compiler = kernels.compiler_version()
    found = {
        "CUDA": str(torch.version.cuda),
        "NCCL": library,
        "architecture": _distinct([f"sm_{device.major}{device.minor}" for device in devices]),
        "kernels": f"built by nvcc {compiler}" if compiler else "not built",
        "driver": _if_known(nvml.driver),
    }
    for index, device in enumerate(devices):
        found[f"CPUs near GPU {index}"] = _if_known(partial(_nearest_cpus, device))
        if index:
            found[f"links of GPU {index}"] = _if_known(partial(_links, device, devices[:index]))
    return found


def _if_known(ask: Callable[[], str]) -> str:
    try:
        return ask()
    except nvml.Unknown as reason:
        return f"unknown, because {reason}"


def _nearest_cpus(device: Any) -> str:
    cpus = nvml.nearest_cpus(str(device.uuid))
    return f"{_ranges(cpus)}, of which this process may use {len(cpus & affinity.allowed_cpus())}"


def _links(device: Any, others: list[Any]) -> str:
    peers: dict[str, list[int]] = {}
    for index, other in enumerate(others):
        peers.setdefault(nvml.link(str(device.uuid), str(other.uuid)), []).append(index)
    return "; ".join(f"to {_ranges(indices)} by {link}" for link, indices in peers.items())


def _ranges(numbers: Collection[int]) -> str:
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    spans = (f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
    return ",".join(spans) or "none"


def _distinct(names: list[str]) -> str:
    return ", ".join(dict.fromkeys(names)) or "no device"
