"""The members that several vendors' modules share with `torch.cuda`, over the simulator."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch

_DEFINED = []  # a library's operators go when it does


def define_operator(schema, body):
    """Give `torch.ops` a vendor's operator, so that torch itself checks each call's arguments."""
    namespace, _, signature = schema.partition("::")
    library = torch.library.Library(namespace, "FRAGMENT")
    library.define(signature)
    library.impl(signature.partition("(")[0], body, "CompositeImplicitAutograd")
    _DEFINED.append(library)


def advance_moments(gradient, mean, square, beta1, beta2):
    mean.mul_(beta1).add_(gradient, alpha=1 - beta1)
    square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)


def event_over_simulator(enable_timing):
    return torch.Event("sim", enable_timing=enable_timing)


class Common:
    """What every vendor with streams has."""

    def __init__(self, sim):
        self._sim = sim

    def device_count(self):
        return self._sim.device_count()

    def Stream(self, device=None, priority=0, **kwargs):
        return torch.Stream("sim", priority=priority)

    def stream(self, stream):
        return self._sim.stream(stream)

    def current_stream(self, device=None):
        return self._sim.current_stream(self._index(device))

    def default_stream(self, device=None):
        return self._sim.default_stream(self._index(device))

    def memory_allocated(self, device=None):
        return self._sim.memory_allocated(self._index(device))

    def max_memory_allocated(self, device=None):
        return self._sim.max_memory_allocated(self._index(device))

    def reset_peak_memory_stats(self, device=None):
        self._sim.reset_peak_memory_stats(self._index(device))

    def manual_seed(self, seed):
        self._sim.manual_seed(seed)

    def manual_seed_all(self, seed):
        self._sim.manual_seed_all(seed)

    def initial_seed(self):
        return self._sim.initial_seed()

    def get_rng_state(self, device="sim"):
        return self._sim.get_rng_state(self._index(device))

    def set_rng_state(self, new_state, device="sim"):
        self._sim.set_rng_state(new_state, self._index(device))

    def _index(self, device):
        return torch.device(device).index if isinstance(device, str | torch.device) else device


class ManyDevices(Common):
    """A module through which one process reaches every device, with a caching allocator."""

    def __init__(self, sim):
        super().__init__(sim)
        self.default_generators = sim.default_generators

    def set_device(self, device):
        self._sim.set_device(device)

    def current_device(self):
        return self._sim.current_device()

    def synchronize(self, device=None):
        self._sim.synchronize(device)

    def Event(self, enable_timing=False, blocking=False, interprocess=False):
        return event_over_simulator(enable_timing)

    def memory_reserved(self, device=None):
        return self._sim.memory_reserved(device)

    def max_memory_reserved(self, device=None):
        return self._sim.max_memory_reserved(device)

    def memory_stats(self, device=None):
        return self._sim.memory_stats(device)

    def empty_cache(self):
        self._sim.empty_cache()

    def _properties(self, device):
        return SimpleNamespace(total_memory=self._sim.mem_get_info(device)[1])


class CudaLike(ManyDevices):
    """What `torch.cuda` and `torch.xpu` add."""

    def __init__(self, sim):
        super().__init__(sim)
        self.default_generators = ()  # as in torch, until the device is initialised

    def init(self):
        self.default_generators = self._sim.default_generators

    @contextmanager
    def device(self, device):
        with self._sim.device(device):
            yield

    def get_device_name(self, device=None):
        return self.get_device_properties(device).name

    def current_stream(self, device=None):
        stream = super().current_stream(device)
        return self.Stream(
            stream_id=stream.stream_id,
            device_index=stream.device_index,
            device_type=stream.device_type,
        )

    def is_current_stream_capturing(self):
        return self._sim.is_current_stream_capturing()

    def _index(self, device):
        index = super()._index(device)
        return self.current_device() if index is None else index


def stream_class(handle_name, handle_of):
    class Stream(torch.Stream):
        def __new__(cls, device=None, priority=0, **kwargs):
            if kwargs:
                return super().__new__(cls, **kwargs)
            return super().__new__(cls, device or "sim", priority=priority)

        def __getattr__(self, name):
            if name != handle_name:
                raise AttributeError(name)
            return handle_of(self)

    return Stream


def numbered_handle(stream):
    return 1000 * (1 + stream.device_index) + stream.stream_id
