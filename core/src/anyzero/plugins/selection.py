"""Choose a backend: the one that `DS_ACCELERATOR` names, or else the best that has a device."""

import os

from anyzero.errors import AcceleratorError
from anyzero.plugins.discovery import installed_plugins
from anyzero.plugins.hints import install_hint
from anyzero.plugins.spec import HOST_BACKEND, Backend

VARIABLE = "DS_ACCELERATOR"


def requested_name() -> str:
    return os.environ.get(VARIABLE, "").strip().lower()


def select_backend() -> Backend:
    if name := requested_name():
        return named_backend(name, asker=f"{VARIABLE} asks for")
    ranked = [
        (plugin.backend.priority, plugin.backend)
        for plugin in installed_plugins().values()
        if plugin.backend and plugin.devices and plugin.backend.priority is not None
    ]
    if not ranked:
        return named_backend(HOST_BACKEND, asker="No backend has a device, so anyzero needs")
    return max(ranked, key=lambda pair: pair[0])[1]


def named_backend(name: str, asker: str) -> Backend:
    plugin = installed_plugins().get(name)
    if plugin is None:
        problem = f"no such backend is installed. {install_hint(name)}"
    elif plugin.backend is None:
        problem = f"its plugin failed: {plugin.failure}. {install_hint(name)}"
    elif not plugin.devices:
        problem = (
            "it finds no device. Check the driver and the visible-devices variable, or set "
            f"{VARIABLE}={HOST_BACKEND} to use the CPU backend. {install_hint(HOST_BACKEND)}"
        )
    else:
        return plugin.backend
    installed = ", ".join(map(str, installed_plugins().values())) or "none"
    raise AcceleratorError(
        f"{asker} the backend {name!r}, but {problem} Installed backends: {installed}."
    )


def refuse_accidental_host(selected: Backend) -> None:
    """Raise if training would run on the CPU although the machine seems to have better."""
    if selected.name != HOST_BACKEND or requested_name():
        return
    on_purpose = f"To train on the CPU on purpose, set {VARIABLE}={HOST_BACKEND}."
    if failed := [plugin for plugin in installed_plugins().values() if plugin.failure]:
        raise AcceleratorError(
            f"Training would fall back to the CPU because of {', '.join(map(str, failed))}. "
            f"Mend or uninstall that plugin. {on_purpose}"
        )
    if device_type := _device_type_that_torch_sees():
        raise AcceleratorError(
            f"torch sees a {device_type} device, but no backend claims it. "
            f"{install_hint(device_type)} {on_purpose}"
        )


def _device_type_that_torch_sees() -> str | None:
    import torch

    module = torch.get_device_module()
    if module is torch.cpu or not module.is_available():
        return None
    return str(module.__name__).rpartition(".")[2]
