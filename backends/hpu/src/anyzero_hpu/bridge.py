"""What the Gaudi bridge keeps outside `torch.hpu`."""

import sys
from importlib import import_module

from torch import nn


def is_lazy() -> bool:
    """Not PT_HPU_LAZY_MODE, which is read only once, and whose default differs by release."""
    return bool(import_module("habana_frameworks.torch.utils.internal").is_lazy())


def mark_step() -> None:
    import_module("habana_frameworks.torch.core").mark_step()


def stop_sharing_weight(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """Keep a parameter out of the class by which lazy mode keeps tied weights tied across `to`.

    That class swaps the parameter for a copy when its data moves, and hides the engine's own class.
    """
    sharing = sys.modules.get("habana_frameworks.torch.core.weight_sharing")
    if sharing is None:
        return
    # A module wraps each parameter as it is first read, unless its name is here.
    vars(module).setdefault("checked_parameters", set()).add(name)
    if type(parameter) is sharing.HabanaParameterWrapper:
        object.__setattr__(parameter, "__class__", nn.Parameter)
        vars(parameter).pop("change_device_placement", None)
        vars(sharing.HabanaParameterWrapper)["db"].pop(id(parameter), None)
