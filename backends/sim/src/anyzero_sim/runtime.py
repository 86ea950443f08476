"""The compiled half of the simulator."""

from functools import cache
from importlib.util import find_spec
from typing import Any

from anyzero.errors import AcceleratorError


@cache
def load() -> Any:
    """Its functions. Loading them does not yet give torch a device."""
    import torch

    library = find_spec("anyzero_sim._runtime")
    try:
        if library is None:
            raise OSError("it has not been compiled")
        torch.ops.load_library(library.origin)
    except OSError as error:
        raise AcceleratorError(
            f"The simulator's library does not load with torch {torch.__version__}: {error}. "
            "Build it again: pip install --no-build-isolation ./backends/sim"
        ) from error
    return torch.ops.anyzero_sim
