"""What NVIDIA's management library knows. It numbers GPUs its own way, so they go by UUID."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_PCIE_PATHS = {
    0: "one board",
    10: "one PCIe switch",
    20: "several PCIe switches",
    30: "a host bridge",
    40: "one NUMA node",
    50: "the link between NUMA nodes",
}


class Unknown(Exception):
    """The error of a question that NVML cannot answer, or of its absence."""


def driver() -> str:
    with _session() as nvml:
        major, minor = divmod(nvml.nvmlSystemGetCudaDriverVersion() // 10, 100)
        return f"{nvml.nvmlSystemGetDriverVersion()}, for CUDA up to {major}.{minor}"


def free_memory(uuid: str) -> int:
    with _session() as nvml:
        return int(nvml.nvmlDeviceGetMemoryInfo(_device(nvml, uuid)).free)


def nearest_cpus(uuid: str) -> set[int]:
    with _session() as nvml:
        words = nvml.nvmlDeviceGetCpuAffinity(_card(nvml, uuid), (os.cpu_count() or 1) // 64 + 1)
    return {cpu for cpu in range(64 * len(words)) if words[cpu // 64] >> cpu % 64 & 1}


def link(uuid: str, other_uuid: str) -> str:
    with _session() as nvml:
        cards = _card(nvml, uuid), _card(nvml, other_uuid)
        status = nvml.nvmlDeviceGetP2PStatus(*cards, nvml.NVML_P2P_CAPS_INDEX_NVLINK)
        if status == nvml.NVML_P2P_STATUS_OK:
            return "NVLink"
        return _PCIE_PATHS.get(nvml.nvmlDeviceGetTopologyCommonAncestor(*cards), "PCIe")


@contextmanager
def _session() -> Iterator[Any]:
    try:
        import pynvml
    except ImportError as error:
        raise Unknown(f"nvidia-ml-py does not import: {error}") from error
    try:
        pynvml.nvmlInit()
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()  # it counts, so other users of NVML are not disturbed
    except pynvml.NVMLError as error:
        raise Unknown(f"NVML said: {error}") from error


def _device(nvml: Any, uuid: str) -> Any:
    # torch gives the UUID without the prefix that tells a card from a MIG instance.
    try:
        return nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except nvml.NVMLError:
        return nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")


def _card(nvml: Any, uuid: str) -> Any:
    device = _device(nvml, uuid)
    is_instance = nvml.nvmlDeviceIsMigDeviceHandle(device)
    return nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device) if is_instance else device
