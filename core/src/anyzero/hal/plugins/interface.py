"""The plugin interface: the one hook that a plugin implements, and what it returns."""

import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pluggy

HAL_VERSION = 1
ENTRY_POINT_GROUP = "anyzero"
HOST_BACKEND = "cpu"

hookspec = pluggy.HookspecMarker(ENTRY_POINT_GROUP)
hookimpl = pluggy.HookimplMarker(ENTRY_POINT_GROUP)


class NoDevice(Exception):
    """The error that a probe raises, in place of returning 0, to say what is absent."""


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

    create_accelerator: Callable[[], Any]
    """Makes the backend's `Accelerator`, which provides its ops and collectives. It runs once."""


@hookspec
def anyzero_backend() -> Backend:
    """Describe the plugin's backend."""
    raise NotImplementedError


def torch_build() -> dict[str, Any]:
    """The members of `torch.version`, without the seconds that importing torch takes."""
    imported = sys.modules.get("torch.version")
    return vars(imported) if imported else _read_version_file()


@cache
def _read_version_file() -> dict[str, Any]:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        raise NoDevice("torch is not installed")
    return runpy.run_path(str(Path(spec.origin).with_name("version.py")))
