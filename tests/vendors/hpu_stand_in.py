"""The Gaudi bridge, after release 1.19 of HabanaAI/gaudi-pytorch-bridge."""

import os
import runpy
from types import SimpleNamespace
from typing import ClassVar

import torch
import torch.distributed as dist

from tests.vendors.forwarding import (
    Common,
    advance_moments,
    define_operator,
    event_over_simulator,
)
from tests.vendors.stand_in import (
    Library,
    install_modules,
    offer_library,
    refuse_helper_threads,
    simulator,
)

_ADAMW = (
    "hpu::optimizer_adamw(Tensor[] gradient_vec, Tensor(a!)[] weight_vec, "
    "Tensor(b!)[] exp_avg_vec, Tensor(c!)[] exp_avg_sq_vec, Tensor neg_step_t, "
    "float beta1, float beta2, float epsilon, {decay}, "
    "Tensor(d!)[]? exp_avg_scales = None, Tensor(e!)[]? exp_avg_sq_scales = None) -> ()"
)
EAGER_ADAMW = _ADAMW.format(decay="Tensor weight_decay, bool has_weight_decay")
LAZY_ADAMW = _ADAMW.format(decay="float weight_decay")

marked_steps = []
compiled_constants = set()


class EagerHpu(Common):
    """A process has one card, which torch calls device 0 whichever it is."""

    def __init__(self, sim, model="GAUDI2"):
        super().__init__(sim)
        self._model, self._is_open = model, False
        self.random = SimpleNamespace(default_generators=[sim.default_generators[0]])

    def is_initialized(self):
        return self._is_open

    def synchronize(self):
        self._index(None)
        self._sim.synchronize()

    def Event(self, enable_timing=False):
        return event_over_simulator(enable_timing)

    def get_device_name(self, device=None):
        return self._model

    def get_device_capability(self, device=None):
        return "1.19.0-stand-in"

    def memory_reserved(self, device=None):
        return self.mem_get_info(device)[1]

    def max_memory_reserved(self, device=None):
        return self.mem_get_info(device)[1]

    def mem_get_info(self, device=None):
        return self._sim.mem_get_info(self._index(device))

    def memory_stats(self, device=None):
        return {
            "Limit": self.memory_reserved(device),
            "InUse": self.memory_allocated(device),
            "MaxInUse": self.max_memory_allocated(device),
        }

    def get_rng_state(self, device="hpu"):
        if torch.device(device).index:
            raise RuntimeError("hpu get_rng_state supports only device 0")
        return self._sim.get_rng_state()

    def _index(self, device):
        self._is_open = True
        return 0


class LazyHpu(EagerHpu):
    def stream(self, stream):
        refuse_helper_threads()  # all threads share one current stream
        return super().stream(stream)

    def HPUGraph(self):
        return self._sim.SimGraph()

    def graph(self, hpu_graph, stream=None, dry_run=False):
        assert not dry_run
        return self._sim.graph(hpu_graph, stream=stream)

    def is_current_stream_capturing(self):
        return self._sim.is_current_stream_capturing()


class Hccl(Library):
    def admit(self, collective, dtype, reduction):
        if collective == "reduce_scatter" and not dtype.is_floating_point:
            raise RuntimeError("HCCL has no arithmetic on integers")

    def move(self, collective, output, input, transfer):
        if collective == "all_reduce" and input.dtype not in (torch.float32, torch.bfloat16):
            converted = input.float()
            transfer(converted, converted)
            output.copy_(converted)
        elif collective != "all_to_all" and input.element_size() == 1 and input.numel() % 2:
            raise RuntimeError("the bridge would grow this tensor over the byte that follows it")
        else:
            transfer(output, input)


def _adamw(gradients, weights, means, squares, neg_step, beta1, beta2, eps, decay, *rest):
    compiled_constants.add((beta1, beta2, eps))
    has_decay = rest[0] if isinstance(decay, torch.Tensor) else True
    for gradient, weight, mean, square in zip(gradients, weights, means, squares, strict=True):
        advance_moments(gradient, mean, square, beta1, beta2)
        if has_decay:
            weight.mul_(decay)
        weight.add_(neg_step * mean / (square.sqrt() + eps))


def _choose_card_as_the_import_does():
    rank, ranks = int(os.environ.get("LOCAL_RANK", -1)), int(os.environ.get("WORLD_SIZE", 1))
    if rank >= 0 and ranks > 1:
        modules = os.environ.get("HABANA_VISIBLE_MODULES", "0,1,2,3,4,5,6,7").split(",")
        os.environ.setdefault("HLS_MODULE_ID", modules[rank])


def guess_addresses_as_the_import_does():
    names = {"RANK": "RANK", "WORLD_SIZE": "SIZE", "LOCAL_RANK": "LOCAL_RANK"}
    if os.environ.keys() >= names.keys():
        return
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        os.environ.update(
            {name: os.environ[f"OMPI_COMM_WORLD_{end}"] for name, end in names.items()}
        )
    os.environ.setdefault("MASTER_ADDR", "localhost")
    os.environ.setdefault("MASTER_PORT", "12345")


class SharedWeight(torch.nn.Parameter):
    """What lazy mode makes of a parameter that is read from its module."""

    db: ClassVar[dict] = {}

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func.__name__ == "__set__" and getattr(args[1], "device", None) not in (
            None,
            args[0].device,
        ):
            raise AttributeError("the wrapper has no attribute 'change_device_placement'")
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


def _share_weights():
    """With the bridge's own code, where a checkout is named."""
    name = "habana_frameworks.torch.core.weight_sharing"
    if checkout := os.environ.get("GAUDI_BRIDGE_SOURCE"):
        members = runpy.run_path(f"{checkout}/python_packages/{name.replace('.', '/')}.py")
        members["enable_weight_sharing"]()
        install_modules({name: {"HabanaParameterWrapper": members["HabanaParameterWrapper"]}})
        return
    read = torch.nn.Module.__getattr__

    def read_and_wrap(module, attribute):
        value, seen = read(module, attribute), vars(module).setdefault("checked_parameters", set())
        if attribute not in seen and type(value) is torch.nn.Parameter:
            value.__class__ = SharedWeight
        seen.add(attribute)
        return value

    torch.nn.Module.__getattr__ = read_and_wrap
    install_modules({name: {"HabanaParameterWrapper": SharedWeight}})


def _narrow_init_process_group():
    start = dist.init_process_group

    def without_device_id(
        backend, init_method=None, timeout=None, world_size=-1, rank=-1, store=None
    ):
        start(backend, init_method, timeout, world_size, rank, store)

    dist.init_process_group = without_device_id


def create(lazy=False, model="GAUDI2"):
    from anyzero_hpu.accelerator import HpuAccelerator

    hpu = (LazyHpu if lazy else EagerHpu)(simulator(), model)
    install_modules(
        {
            "habana_frameworks.torch": {"hpu": hpu},
            "habana_frameworks.torch.core": {"mark_step": lambda: marked_steps.append(None)},
            "habana_frameworks.torch.utils.internal": {"is_lazy": lambda: lazy},
        }
    )
    guess_addresses_as_the_import_does()
    _choose_card_as_the_import_does()
    if lazy:
        _share_weights()
    define_operator(LAZY_ADAMW if lazy else EAGER_ADAMW, _adamw)
    torch._dynamo.register_backend(lambda graph, inputs: graph, name="hpu_backend")
    offer_library("hccl", Hccl)
    _narrow_init_process_group()
    return HpuAccelerator("sim")


def create_lazy():
    return create(lazy=True)


def create_first_generation():
    return create(model="GAUDI")
