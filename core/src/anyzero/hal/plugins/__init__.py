"""How a backend announces itself. Nothing here imports torch until a backend is selected."""

from anyzero.hal.plugins.spec import HAL_VERSION, Backend, NoDevice, hookimpl
from anyzero.hal.plugins.torch_version import torch_build

__all__ = ["HAL_VERSION", "Backend", "NoDevice", "hookimpl", "torch_build"]
