"""What the simulator has seen in this process."""

import warnings

from anyzero.errors import AnyzeroWarning
from anyzero_sim import runtime


def take_faults() -> list[str]:
    """The faults found since the last call, each listed once."""
    return list(runtime.load().take_faults())


def host_synchronisations() -> int:
    """How many times so far the host would have had to wait for a CUDA device."""
    return int(runtime.load().host_synchronisations())


def warn_of_untaken_faults() -> None:
    # Not anyzero's own `warn`, which speaks for one rank only: each rank has its own faults.
    if faults := take_faults():
        heading = "The simulated device found faults that take_faults() never collected:"
        warnings.warn("\n  ".join([heading, *faults]), AnyzeroWarning, stacklevel=1)
