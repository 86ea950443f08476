"""ZeRO training for unmodified PyTorch models, on any vendor's hardware."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anyzero import (
        accelerator,
        checkpointing,
        comm,
        errors,
        lr_schedules,
        ops,
        plugins,
        utils,
        zero,
    )
    from anyzero.accelerator import get_accelerator
    from anyzero.comm import init_distributed
    from anyzero.engine import Engine
    from anyzero.initialization import initialize

__version__ = "0.1.0+src"

__all__ = [
    "Engine",
    "accelerator",
    "checkpointing",
    "comm",
    "errors",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "lr_schedules",
    "ops",
    "plugins",
    "utils",
    "zero",
]

_HOMES = {
    "Engine": "engine",
    "get_accelerator": "accelerator",
    "init_distributed": "comm",
    "initialize": "initialization",
}


def __getattr__(name: str) -> Any:
    # Names load on first use, so that discovering plugins does not import torch.
    if name in _HOMES:
        return getattr(import_module(f"anyzero.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"anyzero.{name}")
    raise AttributeError(f"module 'anyzero' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
