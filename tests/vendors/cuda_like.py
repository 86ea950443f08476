"""What the tests of backends that are shaped like `torch.cuda` have in common."""

import re
import warnings
from pathlib import Path

import torch

from anyzero.errors import AnyzeroWarning
from anyzero.tools.conformance.checks.op_checks import DTYPES
from tests.support.parity import Recipe, adamw, train_each

RECIPE = Recipe(optimizer=adamw, clipping=0.3)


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
SHARED_MEMORY = {"shared_memory.buffers", "shared_memory.terms"}
BEYOND_ADAM = {
    f"ops.{op}.{dtype}"
    for op in ("lion", "adagrad", "sgd", "narrow_step", "codec")
    for dtype in DTYPES
}


def skipped(results):
    return {result.name for result in results if result.skipped}
