"""Choose a backend: the one that `DS_ACCELERATOR` names, or else the best that has a device."""

import os
import shlex
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

from anyzero.errors import AcceleratorError
from anyzero.hal.plugins.discovery import Plugin, find_plugin, installed_plugins
from anyzero.hal.plugins.hints import KNOWN_BACKENDS, install_hint
from anyzero.hal.plugins.interface import HAL_VERSION, HOST_BACKEND, Backend

VARIABLE = "DS_ACCELERATOR"

_chosen: Backend | None = None  # by the script, which overrules everything else


def requested_name() -> str:
    return os.environ.get(VARIABLE, "").strip().lower()


def select_backend() -> Backend:
    if _chosen:
        return _chosen
    if name := requested_name():
        return named_backend(name, asker=f"{VARIABLE} asks for")
    ranked = [
        (plugin.backend.priority, plugin.backend)
        for plugin in installed_plugins().values()
        if plugin.backend and plugin.devices and plugin.backend.priority is not None
    ]
    if not ranked:
        asker = f"{VARIABLE} is not set and no backend offers itself, so anyzero needs"
        return named_backend(HOST_BACKEND, asker)
    # The host loses a tie, so that a vendor who gives no thought to priority is still chosen.
    return max(ranked, key=lambda pair: (pair[0], pair[1].name != HOST_BACKEND))[1]


selected_backend = cache(select_backend)


@cache
def accelerator_of(backend: Backend) -> Any:
    """The backend's `Accelerator`, made on first use."""
    return backend.create_accelerator()


def choose_accelerator(accelerator: Any) -> None:
    """Select an `Accelerator` that the script has made, which needs no plugin."""
    global _chosen
    _chosen = Backend(
        name=accelerator.device_type,
        hal_version=HAL_VERSION,
        priority=None,
        count_devices=accelerator.device_count,
        create_accelerator=lambda: accelerator,
    )
    selected_backend.cache_clear()


def named_backend(name: str, asker: str, *, needs_device: bool = True) -> Backend:
    plugin = find_plugin(name)
    if plugin and plugin.backend and (plugin.devices or not needs_device):
        return plugin.backend
    if plugin is None:
        problem = f"no such backend is installed. {install_hint(name)}"
    elif plugin.failure:
        problem = f"its plugin failed: {_sentence(plugin.failure)} {_reinstall_hint(plugin)}"
    else:
        problem = (
            f"it finds no device: {_sentence(plugin.absence)} To use the CPU backend instead, "
            f"set {VARIABLE}={HOST_BACKEND}. {install_hint(HOST_BACKEND)}"
        )
    installed = ", ".join(map(str, installed_plugins().values())) or "none"
    raise AcceleratorError(
        f"{asker} the backend {name!r}, but {problem} Installed backends: {installed}."
    )


def refuse_accidental_host(selected: Backend) -> None:
    """Raise if training would run on the CPU although the machine seems to have better."""
    if selected.name != HOST_BACKEND or requested_name() or _chosen:
        return
    plugins = installed_plugins()
    if failed := [plugin for plugin in plugins.values() if plugin.failure]:
        distributions = shlex.join(sorted({plugin.origin.distribution for plugin in failed}))
        _refuse(
            f"Training would fall back to the CPU because of {', '.join(map(str, failed))}. "
            f"Mend that plugin, or remove it: pip uninstall {distributions}."
        )
    if device_type := device_type_that_torch_sees():
        plugin = plugins.get(device_type)
        if plugin is None:
            cure = install_hint(device_type)
        elif plugin.devices:
            cure = f"The {device_type} backend is chosen only by {VARIABLE}={device_type}."
        else:
            cure = f"The {device_type} backend finds none: {_sentence(plugin.absence)}"
        _refuse(f"torch sees a {device_type} device, but no backend claims it. {cure}")


def device_type_that_torch_sees() -> str | None:
    import torch

    device_types = list(KNOWN_BACKENDS)
    with suppress(RuntimeError):  # a vendor's package has registered only part of its device
        module = torch.get_device_module()
        # A vendor's module may be any object with any name; torch knows it by its device type.
        device_types += [name for name, value in vars(torch).items() if value is module]
    for device_type in device_types:
        is_available = getattr(getattr(torch, device_type, None), "is_available", None)
        if device_type != HOST_BACKEND and is_available and is_available():
            return device_type
    return None


def _refuse(problem: str) -> NoReturn:
    raise AcceleratorError(
        f"{problem} To train on the CPU on purpose, set {VARIABLE}={HOST_BACKEND}."
    )


def _reinstall_hint(plugin: Plugin) -> str:
    distribution = plugin.origin.distribution
    return f"Mend it, or install a release that works: pip install PATH/TO/{distribution}."


def _sentence(text: str) -> str:
    return f"{text.rstrip('.')}."
