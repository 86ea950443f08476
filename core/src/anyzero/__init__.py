"""ZeRO training for unmodified PyTorch models, on any vendor's hardware."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anyzero import comm, errors, serving, zero
    from anyzero._version import __version__ as __version__
    from anyzero.comm import init_distributed
    from anyzero.compat import utils
    from anyzero.compat.scripts import add_config_arguments
    from anyzero.engine import activations as checkpointing
    from anyzero.engine.engine import Engine
    from anyzero.engine.inference import default_inference_config, init_inference
    from anyzero.engine.inference.engine import InferenceEngine
    from anyzero.engine.initialization import initialize
    from anyzero.hal import accelerator, ops, plugins
    from anyzero.hal.accelerator import get_accelerator
    from anyzero.optim import schedules as lr_schedules
    from anyzero.tools import conformance, plan

__all__ = [
    "Engine",
    "InferenceEngine",
    "accelerator",
    "add_config_arguments",
    "checkpointing",
    "comm",
    "conformance",
    "default_inference_config",
    "errors",
    "get_accelerator",
    "init_distributed",
    "init_inference",
    "initialize",
    "lr_schedules",
    "ops",
    "plan",
    "plugins",
    "serving",
    "utils",
    "zero",
]

_HOMES = {
    "Engine": "engine.engine",
    "InferenceEngine": "engine.inference.engine",
    "__version__": "_version",
    "add_config_arguments": "compat.scripts",
    "default_inference_config": "engine.inference",
    "get_accelerator": "hal.accelerator",
    "init_distributed": "comm",
    "init_inference": "engine.inference",
    "initialize": "engine.initialization",
}


def __getattr__(name: str) -> Any:
    # Names load on first use, so that discovering plugins does not import torch.
    if name in _HOMES:
        return getattr(import_module(f"anyzero.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"anyzero.{name}")
    return import_module("anyzero.compat.importer").look_up_missing(__name__, name)


def __dir__() -> list[str]:
    return sorted(__all__)


class _Finder:
    """The finder of the paths that have no file: DeepSpeed's, and released ones that have moved.

    It goes before Python's own, which would run a moved package's modules a second time.
    """

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if not name.startswith("anyzero.") or name.startswith("anyzero.compat"):
            return None
        return import_module("anyzero.compat.importer").find_under_anyzero(name, path)


sys.meta_path.insert(0, _Finder())

if "ANYZERO_TRIAL" in os.environ:  # `anyzero tune` has started this process
    import_module("anyzero.tools.tune.rank").begin()
