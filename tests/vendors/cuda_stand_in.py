"""`torch.cuda` and NVML over the simulated device."""

import ctypes
import os
import sys
from types import SimpleNamespace

import pynvml
import torch
import torch.distributed as dist

from anyzero_sim.graphs import SimGraph
from tests.vendors.cuda_host_build import use_only_given_kernels
from tests.vendors.forwarding import CudaLike, numbered_handle, stream_class
from tests.vendors.library import Nccl
from tests.vendors.stand_in import offer_library, simulator

# What CUDA calls devices 0 to 3, as under CUDA_VISIBLE_DEVICES. The last is a MIG instance of "a".
UUIDS = ("c", "b", "d", "i")


class _Nvtx:
    def __init__(self):
        self._open = []

    def range_push(self, msg):
        self._open.append(msg)

    def range_pop(self):
        self._open.pop()


class _Runtime:
    """The simulator cannot pin existing memory. Like CUDA, this fails by a code."""

    def cudaHostRegister(self, address, size, flags):
        return 801

    def cudaHostUnregister(self, address):
        return 713


class Pinning:
    """What is pinned, and how much memory that takes."""

    def __init__(self, accelerator):
        self.registered, self.cached_bytes = {}, 0
        allocate = accelerator.allocate_pinned

        def allocate_a_power_of_two(shape, dtype):
            tensor = allocate(shape, dtype)
            self.cached_bytes += 1 << (tensor.nbytes - 1).bit_length()
            return tensor

        accelerator.allocate_pinned, accelerator.module.cudart = (
            allocate_a_power_of_two,
            lambda: self,
        )

    def cudaHostRegister(self, address, size, flags):
        self.registered[address] = size
        return 0

    def cudaHostUnregister(self, address):
        ctypes.memset(address, 0, self.registered.pop(address))  # it must still be mapped
        return 0


class CudaStandIn(CudaLike):
    Stream = stream_class("cuda_stream", numbered_handle)

    def __init__(self, sim, major=9):
        super().__init__(sim)
        self._major, self._contexts = major, set()
        self.nvtx, self.nccl = _Nvtx(), SimpleNamespace(version=lambda: (2, 28, 9))

    def Event(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        return self._sim.Event(enable_timing=enable_timing)

    def get_device_properties(self, device=None):
        return SimpleNamespace(
            name="a stand-in GPU",
            major=self._major,
            minor=0,
            gcnArchName="gfx942",
            total_memory=self._sim.settings.capacity,
            uuid=UUIDS[self._index(device)],
        )

    def mem_get_info(self, device=None):
        self._contexts.add(self._index(device))
        return self._sim.mem_get_info(device)

    def is_bf16_supported(self, including_emulation=True):
        return including_emulation or self._major >= 8

    def cudart(self):
        return _Runtime()

    def CUDAGraph(self, keep_graph=False):
        return SimGraph()

    def graph(
        self,
        cuda_graph,
        pool=None,
        stream=None,
        capture_error_mode="global",
        enable_annotations=False,
        check_input_liveness=False,
    ):
        return self._sim.graph(cuda_graph, pool, stream)


class NvmlStandIn:
    """Four cards. "b" and "c" have NVLink between them, and "d" is on the other socket."""

    NVMLError = pynvml.NVMLError
    NVML_P2P_CAPS_INDEX_NVLINK = pynvml.NVML_P2P_CAPS_INDEX_NVLINK
    NVML_P2P_STATUS_OK = pynvml.NVML_P2P_STATUS_OK

    def __init__(self):
        self._users = 0
        self._free = {"GPU-a": 100, "GPU-b": 200, "GPU-c": 300, "GPU-d": 400, "MIG-i": 50}
        self._cpus = {"GPU-a": {0}, "GPU-b": {0, 1, 2, 5}, "GPU-c": {0, 1, 2, 5}, "GPU-d": {63}}

    def nvmlInit(self):
        self._users += 1

    def nvmlShutdown(self):
        self._users -= 1

    def nvmlSystemGetDriverVersion(self):
        return "580.1"

    def nvmlSystemGetCudaDriverVersion(self):
        return 12080

    def nvmlDeviceGetHandleByUUID(self, uuid):
        if self._users < 1:
            raise self.NVMLError(pynvml.NVML_ERROR_UNINITIALIZED)
        if uuid not in self._free:
            raise self.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return uuid

    def nvmlDeviceIsMigDeviceHandle(self, device):
        return device.startswith("MIG-")

    def nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self, migDevice):
        return {"MIG-i": "GPU-a"}[migDevice]

    def nvmlDeviceGetMemoryInfo(self, handle, version=None):
        return pynvml.c_nvmlMemory_t(free=self._free[handle])

    def nvmlDeviceGetCpuAffinity(self, handle, cpuSetSize):
        mask = sum(1 << cpu for cpu in self._cpus[self._card(handle)])
        return [mask >> 64 * word & 2**64 - 1 for word in range(cpuSetSize)]

    def nvmlDeviceGetP2PStatus(self, device1, device2, p2pIndex):
        are_linked = {self._card(device1), self._card(device2)} == {"GPU-b", "GPU-c"}
        return pynvml.NVML_P2P_STATUS_OK if are_linked else pynvml.NVML_P2P_STATUS_NOT_SUPPORTED

    def nvmlDeviceGetTopologyCommonAncestor(self, device1, device2):
        are_apart = "GPU-d" in (self._card(device1), self._card(device2))
        return pynvml.NVML_TOPOLOGY_SYSTEM if are_apart else pynvml.NVML_TOPOLOGY_SINGLE

    def _card(self, handle):
        if self.nvmlDeviceIsMigDeviceHandle(handle):
            raise self.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return handle


class NvmlWithoutDriver(NvmlStandIn):
    def nvmlInit(self):
        raise self.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)


def create():
    """STAND_IN_BUILD may be "hip", and STAND_IN_NVML "no driver" or "no package"."""
    module = CudaStandIn(simulator(), major=int(os.environ.get("STAND_IN_MAJOR", 9)))
    use_only_given_kernels("anyzero_cuda")
    offer_library("nccl", Nccl)
    dist.is_nccl_available = lambda: True
    setattr(torch.version, os.environ.get("STAND_IN_BUILD", "cuda"), "7.1")
    nvml = {"": NvmlStandIn(), "no driver": NvmlWithoutDriver(), "no package": None}
    sys.modules["pynvml"] = nvml[os.environ.get("STAND_IN_NVML", "")]
    from anyzero_cuda.accelerator import CudaAccelerator

    return CudaAccelerator("sim", module)
