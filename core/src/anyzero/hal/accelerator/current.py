"""The accelerators of this process, each made once, on first use."""

from functools import cache

from anyzero.hal.accelerator.base import Accelerator
from anyzero.hal.plugins.selection import named_backend, select_backend
from anyzero.hal.plugins.spec import HOST_BACKEND, Backend

selected_backend = cache(select_backend)


def get_accelerator() -> Accelerator:
    """The accelerator that `DS_ACCELERATOR` names, or else the best one that has a device."""
    return accelerator_of(selected_backend())


def get_host_accelerator() -> Accelerator:
    """The CPU backend's accelerator, whichever backend is selected."""
    return accelerator_of(named_backend(HOST_BACKEND, asker="Work on the host needs"))


@cache
def accelerator_of(backend: Backend) -> Accelerator:
    return backend.create_accelerator()
