"""Make a parameter's `.grad` and `.data` mean what they do in plain PyTorch.

The engine takes each gradient away as autograd makes it, and torch does not count a write through
`.data`. Both would go wrong without a word, and torch has no hook for either attribute. So
`nn.Parameter` gets a property for each, which does nothing for a parameter that no engine has.
A subclass would be tidier, but torch's compiler and optimizers go by a parameter's exact type.
"""

import math
from collections.abc import Iterable
from functools import cache
from types import FrameType

import torch
from torch import nn

from anyzero._torch_private import calling_frame, clipping_call, never_compiled
from anyzero.errors import AnyzeroError
from anyzero.zero.moving import follow_parameter
from anyzero.zero.owners import owner_of
from anyzero.zero.params.joined import joined_of
from anyzero.zero.params.placeholder import DATA, GRAD, is_placeholder
from anyzero.zero.sharded_param import ShardedParam, sharded_param_of

# The parts of torch that read `.grad` for the script. The rest only carry it along.
_FOR_THE_SCRIPT = ("torch.optim", "torch.amp", "torch.nn.utils")


@cache
def intercept_attributes() -> None:
    data = property(never_compiled(_get_data), never_compiled(_set_data))
    grad = property(never_compiled(_get_grad), never_compiled(_set_grad), never_compiled(_set_grad))
    nn.Parameter.data, nn.Parameter.grad = data, grad  # type: ignore[assignment]


def _get_data(parameter: nn.Parameter) -> torch.Tensor:
    alias: torch.Tensor = DATA.__get__(parameter)  # which unshards it, if the model is running
    if not is_placeholder(parameter) and (owner := owner_of(parameter)):
        owner.note_alias(alias)
    return alias


def _set_data(parameter: nn.Parameter, values: torch.Tensor) -> None:
    if not ((param := sharded_param_of(parameter)) and param.flat.resident) or joined_of(parameter):
        DATA.__set__(parameter, values)
        return
    was_on_host = parameter.is_cpu
    DATA.__set__(parameter, values)
    param.flat.note_shape(param.position)
    if parameter.is_cpu != was_on_host:
        follow_parameter(*param)


def _get_grad(parameter: nn.Parameter) -> torch.Tensor | None:
    from_autograd: torch.Tensor | None = GRAD.__get__(parameter)
    if from_autograd is not None or not (param := _trained(parameter)):
        return from_autograd
    reducer = param.model.reducer
    if not reducer.has_gradients:
        return None
    caller = calling_frame(outside=__name__)
    module = caller.f_globals.get("__name__", "")
    if module.startswith("torch.") and caller.f_code.co_name == "zero_grad":
        reducer.zero_grad({parameter}, param.flat)  # that of a wrapper, or of another optimizer
        return None
    if module.startswith("torch.") and not module.startswith(_FOR_THE_SCRIPT):
        return None
    if not reducer.offers_gradients and _clip_at_the_step(param, caller):
        return None
    return reducer.read(param.flat, param.position)


def _set_grad(parameter: nn.Parameter, values: torch.Tensor | None = None) -> None:
    if param := _trained(parameter):
        param.model.reducer.assign(param.flat, param.position, values)
    else:
        GRAD.__set__(parameter, values)


def _trained(parameter: nn.Parameter) -> ShardedParam | None:
    param = sharded_param_of(parameter)
    return param if param and param.flat.trainable and param.model.is_training else None


def _first_trained(parameters: Iterable[nn.Parameter]) -> nn.Parameter | None:
    return next(filter(_trained, parameters), None)


def _clip_at_the_step(param: ShardedParam, caller: FrameType) -> bool:
    """If torch is clipping gradients that it cannot see, have the step do it, or raise."""
    model = param.model
    if not (call := clipping_call(caller)) or not model.accumulation.at_boundary:
        return False
    if call.max_norm == math.inf:  # it only measures
        return False
    if call.max_norm is not None and param.parameter is not _first_trained(call.parameters):
        return True  # torch reads every parameter's, and once is enough
    given = {p for p in call.parameters if p.requires_grad}
    own = {p for p in model.module.parameters() if p.requires_grad}
    trained = {p for flat in model.flats if flat.trainable for p in flat.parameters} & own
    if call.max_norm is None or not trained <= given <= own:
        raise AnyzeroError(
            "The gradients are sharded, so torch can clip them only by the 2-norm of the whole "
            "model's. For any other clipping, use safe_get_full_grad and safe_set_full_grad from "
            "anyzero.utils, or stage 0, where .grad is whole."
        )
    model.reducer.clip_at_step(call.max_norm)
    return True
