"""What the stand-ins for `torch.cuda` and `torch.xpu` have in common, and what their tests do."""

import re
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch

from anyzero.errors import AnyzeroWarning
from tests.support.parity import Recipe, adamw, train_each

RECIPE = Recipe(optimizer=adamw, clipping=0.3)


class CudaLike:
    default_generators = ()  # as in torch, until the device is initialised

    def __init__(self, sim):
        self._sim = sim

    def init(self):
        self.default_generators = self._sim.default_generators

    def device_count(self):
        return self._sim.device_count()

    def set_device(self, device):
        self._sim.set_device(device)

    def current_device(self):
        return self._sim.current_device()

    @contextmanager
    def device(self, device):
        with self._sim.device(device):
            yield

    def synchronize(self, device=None):
        self._sim.synchronize(device)

    def get_device_name(self, device=None):
        return self.get_device_properties(device).name

    def stream(self, stream):
        return self._sim.stream(stream)

    def current_stream(self, device=None):
        return self._own(self._sim.current_stream(device))

    def is_current_stream_capturing(self):
        return self._sim.is_current_stream_capturing()

    def memory_allocated(self, device=None):
        return self._sim.memory_allocated(device)

    def max_memory_allocated(self, device=None):
        return self._sim.max_memory_allocated(device)

    def memory_reserved(self, device=None):
        return self._sim.memory_reserved(device)

    def max_memory_reserved(self, device=None):
        return self._sim.max_memory_reserved(device)

    def reset_peak_memory_stats(self, device=None):
        self._sim.reset_peak_memory_stats(device)

    def memory_stats(self, device=None):
        return self._sim.memory_stats(device)

    def empty_cache(self):
        self._sim.empty_cache()

    def manual_seed(self, seed):
        self._sim.manual_seed(seed)

    def manual_seed_all(self, seed):
        self._sim.manual_seed_all(seed)

    def initial_seed(self):
        return self._sim.initial_seed()

    def get_rng_state(self, device="sim"):
        return self._sim.get_rng_state(device)

    def set_rng_state(self, new_state, device="sim"):
        self._sim.set_rng_state(new_state, device)

    def _own(self, stream):
        return self.Stream(
            stream_id=stream.stream_id,
            device_index=stream.device_index,
            device_type=stream.device_type,
        )

    def _index(self, device):
        return self.current_device() if device is None else device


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


def declared_in_torch(class_name):
    """The attributes of a C++ class that a CPU build lacks, from torch's type stubs."""
    stubs = (Path(torch.__file__).parent / "_C/__init__.pyi").read_text()
    body = re.search(rf"^class {class_name}\b.*\n((?:    .*\n|\n)+)", stubs, re.MULTILINE)[1]
    return set(re.findall(r"^    (\w+):", body, re.MULTILINE))


def train_twice_noting_warnings(accelerator):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runs = train_each(RECIPE, [3, 3])
    return runs, [str(w.message) for w in caught if w.category is AnyzeroWarning]


def ops_in_use(accelerator):
    builders = map(accelerator.create_op_builder, ("AdamBuilder", "NormBuilder"))
    return [type(builder.load()).__name__ for builder in builders]


def skipped(results):
    return {result.name for result in results if result.skipped}
