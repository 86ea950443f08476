"""torch_mlu after its published source, and torch_sdaa after the calls that DeepSpeed makes."""

import sys

import torch

from tests.support.environments import REPOSITORY
from tests.vendors.forwarding import ManyDevices, advance_moments, define_operator
from tests.vendors.stand_in import install_modules, offer_library, simulator

MLU_ADAM = (
    "fused_adam(Tensor _dummy_overflow_buf, Tensor[] grads, Tensor[] params, Tensor[] exp_avgs, "
    "Tensor[] exp_avg_sqs, float learning_rate, float beta1, float beta2, float epsilon, "
    "int step, int mode, int bias_correction, float weight_decay) -> bool"
)
_SDAA_ADAM = (
    "fused_adam(Tensor[] grads, Tensor[] params, Tensor[] exp_avgs, Tensor[] exp_avg_sqs, "
    "Tensor[] max_exp_avg_sqs, float beta1, float beta2, float eps, float lr, float weight_decay, "
    "int adamw_mode, int step, int bias_correction) -> ()"
)


def project_of(name):
    return REPOSITORY / "examples" / f"anyzero-{name}"


class Cnpx:
    def __init__(self):
        self._open = []

    def range_push(self, msg):
        self._open.append(msg)

    def range_pop(self):
        self._open.pop()


class Mlu(ManyDevices):
    def __init__(self, sim):
        super().__init__(sim)
        self.cnpx = Cnpx()

    def is_bf16_supported(self):
        return self._sim.is_bf16_supported()

    def get_device_name(self, device=None):
        return "MLU590"

    def mem_get_info(self, device=None):
        return self._sim.mem_get_info(device)

    def MLUGraph(self):
        return self._sim.SimGraph()

    def graph(self, mlu_graph, pool=None, stream=None, capture_error_mode="relaxed"):
        return self._sim.graph(mlu_graph, pool, stream)

    def is_current_stream_capturing(self):
        return self._sim.is_current_stream_capturing()


class Sdaa(ManyDevices):
    def is_bf16_supported(self):
        return self._sim.is_bf16_supported()

    def get_device_properties(self, device):
        return self._properties(device)


def _apex_adam(tensors, lr, beta1, beta2, eps, step, decoupled, corrected, decay):
    for gradient, weight, mean, square in zip(*tensors, strict=True):
        gradient = gradient if decoupled else gradient + decay * weight
        advance_moments(gradient, mean, square, beta1, beta2)
        first, second = (1 - beta**step if corrected else 1 for beta in (beta1, beta2))
        change = mean / first / ((square / second).sqrt() + eps)
        weight.sub_(lr * (change + decay * weight if decoupled else change))


def _mlu_adam(overflow, grads, params, means, squares, *settings):
    _apex_adam((grads, params, means, squares), *settings)
    return True


def _sdaa_adam(grads, params, means, squares, maxima, b1, b2, eps, lr, decay, mode, step, fix):
    _apex_adam((grads, params, means, squares), lr, b1, b2, eps, step, mode, fix, decay)


def import_torch_mlu():
    torch.mlu = Mlu(simulator())
    install_modules({"torch_mlu": {"__version__": "1.24.0+torch2.13.0"}})
    sys.modules["torch_mlu.mlu"] = torch.mlu
    define_operator(f"torch_mlu::{MLU_ADAM}", _mlu_adam)
    offer_library("cncl")


def import_torch_sdaa():
    torch.sdaa = Sdaa(simulator())
    install_modules({"torch_sdaa": {}})
    define_operator(f"sdaa::{_SDAA_ADAM}", _sdaa_adam)
    offer_library("tccl")


def create_mlu():
    sys.path.append(str(project_of("mlu") / "src"))
    from anyzero_mlu.accelerator import MluAccelerator

    import_torch_mlu()
    return MluAccelerator("sim")


def create_sdaa():
    sys.path.append(str(project_of("sdaa") / "src"))
    from anyzero_sdaa.accelerator import SdaaAccelerator

    import_torch_sdaa()
    return SdaaAccelerator("sim")
