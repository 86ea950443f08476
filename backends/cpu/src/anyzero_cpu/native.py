"""The compiled module, and the choice of its SIMD path."""

import os
from importlib import import_module
from typing import Any

import torch

from anyzero.errors import ConfigError

SIMD_VARIABLE = "ANYZERO_CPU_SIMD"
SIMD_PATHS = ("portable", "avx2", "avx512")


def load() -> Any:
    """The module. The ImportError says why, if there is none."""
    try:
        return import_module("anyzero_cpu._native")
    except ModuleNotFoundError:
        raise ImportError(
            "anyzero-cpu was installed without a C++ compiler or Python's headers. Once they are "
            "there, run: anyzero build cpu"
        ) from None


def kernels() -> Any:
    """The best SIMD path that the processor has, or a lower one if the environment says so."""
    ceiling = os.environ.get(SIMD_VARIABLE, "").strip().lower() or SIMD_PATHS[-1]
    if ceiling not in SIMD_PATHS:
        raise ConfigError(f"{SIMD_VARIABLE} is {ceiling!r}. Use one of: {', '.join(SIMD_PATHS)}.")
    allowed = SIMD_PATHS[: SIMD_PATHS.index(ceiling) + 1]
    return next(path for path in load().usable_paths() if path.name in allowed)


def dtype_codes() -> dict[torch.dtype, Any]:
    return {getattr(torch, name): code for name, code in load().Dtype.__members__.items()}
