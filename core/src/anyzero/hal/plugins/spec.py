"""The one hook that a plugin implements, and what it returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from anyzero.hal.accelerator import Accelerator

HAL_VERSION = 1
ENTRY_POINT_GROUP = "anyzero"
HOST_BACKEND = "cpu"

hookspec = pluggy.HookspecMarker(ENTRY_POINT_GROUP)
hookimpl = pluggy.HookimplMarker(ENTRY_POINT_GROUP)


class NoDevice(Exception):
    """A probe raises this, instead of returning 0, to say what is absent and how to get it."""


@dataclass(frozen=True, kw_only=True)
class Backend:
    """A light description of a backend. Making one must not import the vendor's stack."""

    name: str
    """What `DS_ACCELERATOR` calls it. The entry point should have the same name."""

    hal_version: int
    """The version of these interfaces that it was written against, as a literal number."""

    priority: int | None
    """The highest with a device is selected. The host has 0. `None` is selected only by name."""

    count_devices: Callable[[], int]
    """A cheap probe that opens no device.

    Where the hardware, its driver or the vendor's package is absent, it returns 0 or raises
    `NoDevice`. Any other error counts as a failure, which stops a fallback to the CPU.
    """

    create_accelerator: Callable[[], Accelerator]
    """Called at most once. The accelerator in turn provides the op builders and collectives."""


@hookspec
def anyzero_backend() -> Backend:
    """Describe the plugin's backend."""
    raise NotImplementedError
