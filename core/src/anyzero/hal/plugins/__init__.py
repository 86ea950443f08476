"""How a backend announces itself. Nothing here imports torch until a backend is selected."""

from anyzero.hal.plugins.interface import HAL_VERSION, Backend, NoDevice, hookimpl, torch_build

__all__ = ["HAL_VERSION", "Backend", "NoDevice", "hookimpl", "torch_build"]
