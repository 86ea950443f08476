"""Make calls on the caller's own model and optimizer mean what they do in plain PyTorch.

The engine takes each `.grad` away, so those calls would otherwise do nothing, silently. All that
is installed here finds the engine through the parameters, so copies of the objects are unaffected.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from anyzero.errors import AnyzeroError
from anyzero.zero.owners import sharded_param_of
from anyzero.zero.params.placeholder import is_hidden


def redirect_zero_grad(owner: nn.Module | Optimizer) -> None:
    vars(owner)["zero_grad"] = partial(_zero_grad, owner)


def guard_load_state_dict(module: nn.Module) -> None:
    """Not a hook, which would also stop transformers from loading one gathered module at a time."""
    vars(module)["load_state_dict"] = partial(_load_state_dict, module)


def refuse_direct_steps(optimizer: Optimizer) -> None:
    optimizer.register_step_pre_hook(_refuse_step)


def _zero_grad(owner: nn.Module | Optimizer, set_to_none: bool = True) -> None:
    type(owner).zero_grad(owner, set_to_none)  # type: ignore[arg-type]
    parameters = set(_parameters(owner))
    for model in {place.model for place in map(sharded_param_of, parameters) if place}:
        model.reducer.zero_grad(parameters)


def _load_state_dict(
    module: nn.Module, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any
) -> Any:
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if name in state_dict and is_hidden(parameter):
            raise AnyzeroError(
                f"{name} is sharded, so nothing was loaded. Call load_state_dict inside "
                "`with anyzero.zero.GatheredParameters(model.parameters(), modifier_rank=0):`, "
                "or use engine.load_module_state_dict."
            )
    return type(module).load_state_dict(module, state_dict, *args, **kwargs)


def _refuse_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    # In the engine's own steps the groups hold shards, which have no placement.
    places = filter(None, map(sharded_param_of, _parameters(optimizer)))
    if any(place.model.is_training for place in places):
        raise AnyzeroError(
            "This optimizer was given to initialize, so it no longer sees the gradients. "
            "Call engine.step() in place of its step()."
        )


def _parameters(owner: nn.Module | Optimizer) -> Iterable[torch.Tensor]:
    if isinstance(owner, nn.Module):
        return owner.parameters()
    return (parameter for group in owner.param_groups for parameter in group["params"])
