"""Make calls on the caller's own model and optimizer mean what they do in plain PyTorch.

The engine takes each `.grad` away, so those calls would otherwise do nothing, silently. All that
is installed here finds the engine through the parameters, so copies of the objects are unaffected.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from anyzero._torch_private import is_called_from
from anyzero.errors import AnyzeroError, warn
from anyzero.zero.params.rounded import RoundedResidentFlat
from anyzero.zero.sharded_param import sharded_param_of

# These refuse a model whose tensors are parts of a larger one, as those in a flat are.
_WRITERS = ("safetensors.", "huggingface_hub.serialization.")

_hooked = WeakSet[nn.Module]()
_rounding_hooks = WeakKeyDictionary[nn.Module, RemovableHandle]()


def redirect_modules(model: nn.Module) -> None:
    for module in model.modules():
        redirect_zero_grad(module)
        separate_state_for_writers(module)
        _watch_for_rounded_state(module)


def separate_state_for_writers(module: nn.Module) -> None:
    if module not in _hooked and not isinstance(module, torch.jit.ScriptModule):
        _hooked.add(module)
        module.register_state_dict_post_hook(_separate_state)


def redirect_zero_grad(holder: nn.Module | Optimizer) -> None:
    vars(holder)["zero_grad"] = partial(_zero_grad, holder)


def refuse_direct_steps(optimizer: Optimizer) -> None:
    optimizer.register_step_pre_hook(_refuse_step)


def _zero_grad(holder: nn.Module | Optimizer, set_to_none: bool = True) -> None:
    parameters = set(_parameters(holder))
    for model in {param.model for param in map(sharded_param_of, parameters) if param}:
        model.reducer.zero_grad(parameters)
    type(holder).zero_grad(holder, set_to_none)  # type: ignore[arg-type]


def _separate_state(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """Give a writer copies in host memory. Any other caller may want to write to the weights."""
    if prefix or not is_called_from(_WRITERS):
        return
    copies: dict[tuple[object, ...], torch.Tensor] = {}  # so that tied weights stay tied
    for name, tensor in state.items():
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if is_plain and tensor.nbytes < tensor.untyped_storage().nbytes():
            key = tensor.data_ptr(), tensor.shape, tensor.stride()
            if key not in copies:
                copies[key] = tensor.to("cpu", copy=True)
            state[name] = copies[key]


def _watch_for_rounded_state(module: nn.Module) -> None:
    """The hook outlives the engine, as the rounding does. It stays until the next engine."""
    if earlier := _rounding_hooks.pop(module, None):
        earlier.remove()
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    if not is_scripted and any(map(_is_rounded, module.parameters(recurse=False))):
        _rounding_hooks[module] = module.register_state_dict_post_hook(_warn_if_rounded)


def _warn_if_rounded(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """A caller that asks for the parameters themselves, as checkpoints do, is not saving them."""
    for name, parameter in module.named_parameters(recurse=False):
        is_rounded = _is_rounded(parameter) or sharded_param_of(parameter) is None
        if is_rounded and state.get(prefix + name, parameter) is not parameter:
            warn(
                "This state_dict has weights that are rounded to 8 bits, because of "
                "allow_rounded_parameters. To save the exact ones, call engine.save_16bit_model, "
                "or export a checkpoint. After engine.destroy(), only a checkpoint has them."
            )
            return


def _is_rounded(parameter: torch.Tensor) -> bool:
    param = sharded_param_of(parameter)
    return param is not None and isinstance(param.flat, RoundedResidentFlat)


def _refuse_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    # In the engine's own steps the groups hold shards, which have no owner.
    params = filter(None, map(sharded_param_of, _parameters(optimizer)))
    if any(param.model.is_training for param in params):
        raise AnyzeroError(
            "This optimizer was given to initialize, so it no longer sees the gradients. "
            "Call engine.step() in place of its step()."
        )


def _parameters(holder: nn.Module | Optimizer) -> Iterable[torch.Tensor]:
    if isinstance(holder, nn.Module):
        return holder.parameters()
    return (parameter for group in holder.param_groups for parameter in group["params"])
