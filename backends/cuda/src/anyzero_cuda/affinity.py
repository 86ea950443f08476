"""Keep a rank on the cores nearest to its GPU, where that is asked for."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from anyzero.errors import warn
from anyzero.hal.host import env_flag
from anyzero_cuda import nvml

VARIABLE = "ANYZERO_CUDA_BIND_CPUS"


def binding_was_asked_for() -> bool:
    return env_flag(VARIABLE)


@cache
def allowed_cpus() -> frozenset[int]:
    """As they were before any binding, so that the next can move to another GPU's."""
    if not hasattr(os, "sched_getaffinity"):
        raise nvml.Unknown("this system has no CPU affinity")
    return frozenset(os.sched_getaffinity(0))


def bind_near(uuid: str) -> None:
    # NVML's own call for this would overrule the job scheduler, and bind only one thread.
    try:
        cpus = allowed_cpus() & nvml.nearest_cpus(uuid) or allowed_cpus()
    except nvml.Unknown as reason:
        warn(f"{VARIABLE} has no effect, because {reason}.")
        return
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cpus)
