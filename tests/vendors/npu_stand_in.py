"""torch_npu, after the torch-npu 2.13.0 wheel."""

import torch

from tests.vendors.forwarding import ManyDevices, advance_moments
from tests.vendors.stand_in import Library, install_modules, offer_library, simulator

_REDUCIBLE = {torch.int8, torch.int16, torch.int32, torch.int64}
_REDUCIBLE |= {torch.float16, torch.bfloat16, torch.float32}


class Mstx:
    def __init__(self):
        self._started, self._ended = [], []

    def range_start(self, message, stream=None, domain="default"):
        self._started.append(message)
        return len(self._started)

    def range_end(self, range_id, domain="default"):
        self._ended.append(self._started[range_id - 1])


class OldUtils:
    def __init__(self, has_infinity):
        self._has_infinity = has_infinity

    def is_support_inf_nan(self):
        return self._has_infinity


class Utils(OldUtils):
    def get_cann_version(self, module="CANN"):
        return {"CANN": "8.5.0"}.get(module, "")


class Runtime:
    """It answers with ACL's error codes."""

    def __init__(self):
        self._registered = set()

    def npuHostRegister(self, ptr, size, flags, /):
        if flags not in (0x2, 0x10000000):
            return 107000
        if ptr % 4096 or ptr in self._registered:
            return 507899
        self._registered.add(ptr)
        return 0

    def npuHostUnregister(self, ptr, /):
        self._registered.remove(ptr)
        return 0


class OldNpu(ManyDevices):
    """An early release on a first-generation chip: no graphs, bf16 or infinities."""

    def __init__(self, sim):
        super().__init__(sim)
        self.mstx, self.utils = Mstx(), OldUtils(has_infinity=False)

    def get_device_name(self, device_name=None):
        return "Ascend910"

    def is_bf16_supported(self, including_emulation=False):
        return self._sim.is_bf16_supported()

    def mem_get_info(self, device=None):
        return self._sim.mem_get_info(device)


class Npu(OldNpu):
    def __init__(self, sim):
        super().__init__(sim)
        self.utils, self._runtime = Utils(has_infinity=True), Runtime()

    def npurt(self):
        return self._runtime

    def NPUGraph(self):
        return self._sim.SimGraph()

    def graph(
        self,
        npu_graph,
        pool=None,
        stream=None,
        auto_dispatch_capture=False,
        capture_error_mode="global",
    ):
        return self._sim.graph(npu_graph, pool, stream)

    def is_current_stream_capturing(self):
        return self._sim.is_current_stream_capturing()


class Hccl(Library):
    def admit(self, collective, dtype, reduction):
        if reduction is not None and dtype not in _REDUCIBLE:
            raise RuntimeError(f"HCCL {collective}: unsupported data type {dtype}")


def npu_apply_adam_w(
    beta1_power,
    beta2_power,
    lr,
    weight_decay,
    beta1,
    beta2,
    epsilon,
    grad,
    max_grad_norm,
    amsgrad,
    maximize,
    *,
    out,
):
    """The formula in the operator's documentation."""
    var, m, v = out
    assert max_grad_norm is None and not amsgrad
    assert {(t.dtype, t.shape) for t in out} == {(grad.dtype, grad.shape)}
    advance_moments(-grad if maximize else grad, m, v, beta1, beta2)
    m_hat, v_hat = m / (1 - beta1_power * beta1), v / (1 - beta2_power * beta2)
    var.sub_(lr / (v_hat.sqrt() + epsilon) * m_hat + lr * weight_decay * var)
    return out


def create(release=Npu):
    from anyzero_npu.accelerator import NpuAccelerator

    members = {"npu": release(simulator()), "npu_apply_adam_w": npu_apply_adam_w}
    install_modules({"torch_npu": {"__version__": "2.13.0", **members}})
    offer_library("hccl", Hccl)
    return NpuAccelerator("sim")


def create_old():
    return create(OldNpu)
