"""`torch.xpu` and IPEX over the simulated device."""

import ctypes
import os
import sys
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import torch
import torch.distributed as dist

from anyzero_sim.graphs import SimGraph
from tests.vendors.cuda_host_build import use_only_given_kernels
from tests.vendors.forwarding import CudaLike, numbered_handle, stream_class
from tests.vendors.library import Nccl
from tests.vendors.stand_in import install_modules, offer_library, simulator

QUEUE_VARIABLE = "STAND_IN_SYCL_QUEUE"


@cache
def _real_queue():
    """The library that holds a real SYCL queue, where a test has built one."""
    if QUEUE_VARIABLE not in os.environ:
        return None
    library = ctypes.CDLL(os.environ[QUEUE_VARIABLE])
    library.queue_address.restype = ctypes.c_void_p
    return library


def _queue_of(stream):
    return _real_queue().queue_address() if _real_queue() else numbered_handle(stream)


class OldXpuStandIn(CudaLike):
    """torch 2.5's: it has no graphs and no `mem_get_info`. None has `default_stream`."""

    Stream = stream_class("sycl_queue", _queue_of)

    @property
    def default_stream(self):
        raise AttributeError("module 'torch.xpu' has no attribute 'default_stream'")

    def __dir__(self):
        return set(super().__dir__()) - {"default_stream"}

    def Event(self, enable_timing=False):
        return self._sim.Event(enable_timing=enable_timing)

    @contextmanager
    def device(self, device):
        with super().device(device):
            yield
        if _real_queue():  # the simulator's next operator runs at once, outside that queue
            _real_queue().wait_for_queue()

    def get_device_properties(self, device=None):
        return SimpleNamespace(
            name="a stand-in GPU",
            platform_name="Level-Zero",
            driver_version="1.6.33",
            total_memory=self._sim.settings.capacity,
            has_fp16=True,
            has_fp64="fp64" in self._sim.settings.capabilities,
        )


class XpuStandIn(OldXpuStandIn):
    def __init__(self, sim, is_integrated=False):
        super().__init__(sim)
        self._is_integrated = is_integrated

    def get_device_properties(self, device=None):
        properties = super().get_device_properties(device)
        properties.has_bfloat16_conversions = not self._is_integrated
        return properties

    def is_bf16_supported(self, including_emulation=True):
        return including_emulation or not self._is_integrated

    def mem_get_info(self, device=None):
        if self._is_integrated:
            raise RuntimeError("The device doesn't support querying the available free memory.")
        return (self._sim.settings.capacity,) * 2  # stale: it has not seen any allocation

    def XPUGraph(self, keep_graph=False):
        return SimGraph()

    def graph(self, xpu_graph, pool=None, stream=None):
        return self._sim.graph(xpu_graph, pool, stream)


def create():
    """STAND_IN_XPU may be "integrated"."""
    module = XpuStandIn(simulator(), os.environ.get("STAND_IN_XPU") == "integrated")
    offer_library("xccl", Nccl)
    dist.is_xccl_available = lambda: True
    torch.version.xpu = "20250302"
    return _over(module)


def create_old():
    """Old torch with oneCCL's add-on. A test puts IPEX, of some version, on STAND_IN_PATH."""
    module = OldXpuStandIn(simulator())
    sys.path.append(os.environ["STAND_IN_PATH"])
    del dist.is_xccl_available
    install_modules({"oneccl_bindings_for_pytorch": {}})
    offer_library("ccl")
    return _over(module)


def _over(module):
    use_only_given_kernels("anyzero_xpu")
    from anyzero_xpu.accelerator import XpuAccelerator

    return XpuAccelerator("sim", module)


def install_ipex(folder, version, on_import):
    info = folder / f"intel_extension_for_pytorch-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: intel_extension_for_pytorch\nVersion: {version}\n")
    (folder / "intel_extension_for_pytorch.py").write_text(on_import)
    return {"STAND_IN_PATH": str(folder)}


def register_ipex_operators():
    """The signature and the formula are those of IPEX's csrc/gpu/aten/operators/FusedAdamW.cpp."""

    @torch.library.custom_op(
        "torch_ipex::adamw_fused_step", mutates_args=["param_", "exp_avg_", "exp_avg_sq_"]
    )
    def step_once(
        param_: torch.Tensor,
        exp_avg_: torch.Tensor,
        exp_avg_sq_: torch.Tensor,
        max_exp_avg_sq_: torch.Tensor,
        grad_: torch.Tensor,
        param2_: torch.Tensor,
        amsgrad: bool,
        step: float,
        beta1: float,
        beta2: float,
        learning_rate: float,
        weight_decay: float,
        eps: float,
    ) -> None:
        assert min(learning_rate, weight_decay, eps, beta1, beta2) >= 0 and max(beta1, beta2) < 1
        for tensor in (param_, exp_avg_, exp_avg_sq_, grad_):
            assert (tensor.dtype, tensor.shape) == (torch.float32, param_.shape)
        assert not amsgrad and not param2_.numel(), "the stand-in has only the plain fp32 mode"
        beta1, beta2 = torch.tensor([beta1, beta2]).tolist()  # it rounds them to fp32 first
        exp_avg_.copy_(exp_avg_ * beta1 + grad_ * (1 - beta1))
        exp_avg_sq_.copy_(exp_avg_sq_ * beta2 + grad_ * grad_ * (1 - beta2))
        update = exp_avg_ / ((exp_avg_sq_ / (1 - beta2**step)).sqrt() + eps)
        param_.mul_(1 - learning_rate * weight_decay)
        param_.sub_(update * (learning_rate / (1 - beta1**step)))
