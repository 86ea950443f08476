"""Parameters that a module uses although they are another's."""

import weakref

from torch import nn

_declared = weakref.WeakKeyDictionary[nn.Module, list[nn.Parameter]]()


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Say, before `initialize`, that the module reads the parameter.

    Such a parameter is found and gathered anyway, but then stays whole until backward ends. One
    that is declared is whole only while the module runs, also for code that torch cannot see into.
    """
    if not isinstance(parameter, nn.Parameter):
        raise TypeError(f"parameter must be a torch.nn.Parameter, not {type(parameter).__name__}.")
    _declared.setdefault(module, []).append(parameter)


def unregister_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    _declared[module] = [other for other in external_parameters(module) if other is not parameter]


def external_parameters(module: nn.Module) -> list[nn.Parameter]:
    return _declared.get(module, [])
