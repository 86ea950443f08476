"""Tensors on the meta device: giving them values, and making again what no checkpoint has."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from anyzero.checkpoint.export.description import transformers_model_in
from anyzero.checkpoint.export.lazy import Lazy
from anyzero.checkpoint.weights.matching import Match
from anyzero.errors import ConfigError
from anyzero.zero.owners import shape_of


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters and buffers, under each of their names."""
    parameters = model.named_parameters(remove_duplicate=False)
    return dict([*parameters, *model.named_buffers(remove_duplicate=False)])


def replace_tensors(model: nn.Module, new: Mapping[torch.Tensor, torch.Tensor]) -> None:
    """Under all of their names, so that ties hold. A meta tensor cannot be given other `.data`."""
    for name, tensor in named_tensors(model).items():
        if tensor in new:
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, new[tensor])


def in_place_of(old: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """The values, as a parameter if `old` is one."""
    if not isinstance(old, nn.Parameter):
        return values
    new = nn.Parameter(values, old.requires_grad)
    new.__class__ = type(old)
    vars(new).update(vars(old))
    return new


def give_values(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Make a meta tensor a real one. It stays the same object, with the same attributes."""
    new = in_place_of(tensor, values.detach())
    vars(new).update(vars(tensor))
    torch.utils.swap_tensors(tensor, new)


def stand_in_for(tensor: torch.Tensor) -> torch.Tensor:
    """A meta tensor that code can take for this one."""
    blank = torch.empty(shape_of(tensor), dtype=tensor.dtype, device="meta")
    return nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank


def load_other_entries(model: nn.Module, match: Match) -> None:
    """Those that are neither parameters nor buffers."""
    if match.others:
        others = {n: v.contiguous() if isinstance(v, Lazy) else v for n, v in match.others.items()}
        model.load_state_dict(others, strict=False)


def restore_unsaved(model: nn.Module) -> None:
    """Have transformers tie its weights, and compute buffers such as rotary frequencies."""
    saved = model.state_dict(keep_vars=True).keys()
    makers: dict[str, Any] = {}
    for path, module in model.named_modules():
        if transformers_model_in(module) is module:
            makers[path] = module
            if any(parameter.is_meta for parameter in module.parameters()):
                makers[path].tie_weights()  # accelerate's `init_empty_weights` unties them
        own = module.named_buffers(path, recurse=False)
        if unsaved := [buffer for name, buffer in own if buffer.is_meta and name not in saved]:
            above = [m for p, m in makers.items() if f"{path}.".startswith(f"{p}." if p else "")]
            # `_init_weights` would also draw new values for any weights that the module has.
            if above and all(parameter.is_meta for parameter in module.parameters()):
                _compute_buffers(above[-1], module, unsaved)


def refuse_unfilled(model: nn.Module, to_be_loaded: Collection[str]) -> None:
    for name, tensor in named_tensors(model).items():
        if not tensor.is_meta or name in to_be_loaded:
            continue
        if not to_be_loaded:
            raise ConfigError(
                f"{name} is on the meta device, so it has no values. Pass checkpoint= to load them."
            )
        raise ConfigError(
            f"{name} is on the meta device, and is in no state dict, so no checkpoint has its "
            "values. Build the model under accelerate's init_empty_weights(), which leaves buffers "
            "real, or give it its values beforehand."
        )


def _compute_buffers(maker: Any, module: nn.Module, buffers: list[torch.Tensor]) -> None:
    """From zeros and then from ones, since only a buffer that it sets comes out the same."""
    names = [name for name, b in module.named_buffers(recurse=False) if b in set(buffers)]
    results = []
    for start in (torch.zeros_like, torch.ones_like):
        for name, buffer in zip(names, buffers, strict=True):
            setattr(module, name, start(buffer, device="cpu"))
        maker._init_weights(module)
        results.append([module.get_buffer(name) for name in names])
    for name, buffer, first, second in zip(names, buffers, *results, strict=True):
        setattr(module, name, second if torch.equal(first, second) else buffer)
