"""ZeRO training for unmodified PyTorch models, on any vendor's hardware."""

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anyzero import comm, errors, zero
    from anyzero._version import __version__ as __version__
    from anyzero.comm import init_distributed
    from anyzero.compat import utils
    from anyzero.compat.scripts import add_config_arguments
    from anyzero.engine import activations as checkpointing
    from anyzero.engine.engine import Engine
    from anyzero.engine.initialization import initialize
    from anyzero.hal import accelerator, ops, plugins
    from anyzero.hal.accelerator import get_accelerator
    from anyzero.optim import schedules as lr_schedules
    from anyzero.tools import conformance, plan

__all__ = [
    "Engine",
    "accelerator",
    "add_config_arguments",
    "checkpointing",
    "comm",
    "conformance",
    "errors",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "lr_schedules",
    "ops",
    "plan",
    "plugins",
    "utils",
    "zero",
]

_HOMES = {
    "Engine": "engine.engine",
    "__version__": "_version",
    "add_config_arguments": "compat.scripts",
    "get_accelerator": "hal.accelerator",
    "init_distributed": "comm",
    "initialize": "engine.initialization",
}


def __getattr__(name: str) -> Any:
    # Names load on first use, so that discovering plugins does not import torch.
    if name in _HOMES:
        return getattr(import_module(f"anyzero.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"anyzero.{name}")
    return _deepspeed_name(__name__, name)


def __dir__() -> list[str]:
    return sorted(__all__)


# The rest gives this package DeepSpeed's paths, such as `ops.adam`. They are listed in
# compat/paths.py, which is not loaded until something is missing without it.


def _deepspeed_name(module: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return import_module("anyzero.compat.importer").look_up(module, name)


_MOVED = {
    "anyzero.accelerator": "anyzero.hal.accelerator",
    "anyzero.checkpointing": "anyzero.engine.activations",
    "anyzero.conformance": "anyzero.tools.conformance",
    "anyzero.lr_schedules": "anyzero.optim.schedules",
    "anyzero.ops": "anyzero.hal.ops",
    "anyzero.plan": "anyzero.tools.plan",
    "anyzero.plugins": "anyzero.hal.plugins",
    "anyzero.utils": "anyzero.compat.utils",
    "anyzero.utils.zero_to_fp32": "anyzero.compat.utils.zero_to_fp32",
}


class _MovedFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        return ModuleSpec(name, self) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_MOVED[module.__name__])


class _LastFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name.startswith("anyzero."):
            return import_module("anyzero.compat.importer").Importer(__name__).find_spec(name)
        return None


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        """Importing a subpackage ends here. These are the ones that DeepSpeed has too."""
        if name in ("accelerator", "checkpoint", "comm", "ops", "utils", "zero"):
            vars(value).setdefault("__getattr__", partial(_deepspeed_name, f"anyzero.{name}"))
        super().__setattr__(name, value)


sys.meta_path.insert(0, _MovedFinder())
sys.meta_path.append(_LastFinder())
sys.modules[__name__].__class__ = _Package
