"""Find the GPU, or say what is missing. torch is imported only on a Mac."""

import platform

from anyzero.hal.plugins import NoDevice


def count_devices() -> int:
    if (system := platform.system()) != "Darwin":
        raise NoDevice(f"Metal is part of macOS, and this is {system}. It needs a Mac")

    import torch

    if not torch.backends.mps.is_built():
        raise NoDevice(
            f"torch {torch.__version__} was built without MPS. "
            "Install torch from PyPI, into an arm64 build of Python"
        )
    if not torch.backends.mps.is_available():
        raise NoDevice(
            "torch finds no Metal device that it supports. Update macOS, and run outside any "
            "virtual machine that hides the GPU"
        )
    return 1
