"""What the stand-ins for `torch.cuda` and `torch.xpu` have in common, and what their tests do."""

import re
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch

from anyzero.conformance.checks.op_checks import DTYPES
from anyzero.errors import AnyzeroWarning
from tests.support.parity import Recipe, adamw, train_each
from tests.vendors.forwarding import ManyDevices

RECIPE = Recipe(optimizer=adamw, clipping=0.3)


class CudaLike(ManyDevices):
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


HOST_ONLY = {"ops.async_io.native"}
BEYOND_ADAM = {f"ops.{op}.{dtype}" for op in ("lion", "adagrad", "sgd") for dtype in DTYPES}


def skipped(results):
    return {result.name for result in results if result.skipped}
