"""A sharded model's state dict, under the names that a checkpoint uses."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from anyzero.checkpoint._torch_private import has_own_loading
from anyzero.zero.params.packed import Packed, Scales
from anyzero.zero.sharded_param import ShardedParam, sharded_param_of


def plain_name(name: str) -> str:
    """The name without what `torch.compile` adds to it."""
    return f".{name}".replace("._orig_mod.", ".")[1:]


class ModelState:
    """A module's state dict, sorted into its sharded parameters and everything else."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._state = module.state_dict(keep_vars=True)
        self.parameters: dict[ShardedParam, list[str]] = {}
        """Each parameter's names. A tied one has several."""
        self.others: dict[str, Any] = {}
        """Buffers, extra state, and parameters that came after `initialize`."""
        named = dict(module.named_parameters(remove_duplicate=False))
        for name, value in self._state.items():
            value = named.get(name, value)  # a state_dict method may ignore keep_vars
            if isinstance(value, torch.Tensor) and (param := sharded_param_of(value)):
                self.parameters.setdefault(param, []).append(plain_name(name))
            else:
                self.others[plain_name(name)] = (
                    value.detach() if isinstance(value, Scales) else value
                )
        # A hook may leave a parameter out of the state dict. If it is trained, it is saved anyway.
        for name, parameter in named.items():
            if name in self._state:
                continue
            if (param := sharded_param_of(parameter)) and param.flat.trainable:
                self.parameters.setdefault(param, [plain_name(name)])
        self.quantised = {plain_name(n) for n, p in named.items() if _is_quantised_weight(p)}
        self.scales = {
            plain_name(name): weight
            for name, value in (self._state.items() if self.quantised else ())
            if (weight := weight_decoded_by(plain_name(name), value)) in self.quantised
        }
        """The names that go with a quantised weight, each with that of its weight."""

    def others_to_save(self, exclude_frozen: bool) -> dict[str, Any]:
        """A quantised weight is always frozen, and its scales mean nothing without it."""
        return {n: v for n, v in self.others.items() if not (exclude_frozen and n in self.scales)}

    def as_state_dict(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The values under the module's own names, with the versions that loading looks for."""
        own = {plain_name(name): name for name in self._state}
        state: Any = OrderedDict((own.get(plain_name(n), n), value) for n, value in values.items())
        vars(state).update(getattr(self._state, "__dict__", {}))
        return state  # type: ignore[no-any-return]

    def self_loading(self) -> set[str]:
        """The names in `others` that belong to a module which may resize them as it loads."""
        if not self.others:
            return set()
        modules = self._module.named_modules(remove_duplicate=False)
        prefixes = tuple(plain_name(f"{n}." if n else "") for n, m in modules if has_own_loading(m))
        return {name for name in self.others if name.startswith(prefixes)}

    def make_buffers_writable(self) -> None:
        """Replace those that were made under `inference_mode`. Call it outside that mode."""
        copies = {b: b.clone() for b in self._module.buffers() if b.is_inference()}
        if not copies:
            return
        for module in self._module.modules():
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                if buffer in copies:
                    setattr(module, name, copies[buffer])

    def load_others(self, values: Mapping[str, Any]) -> None:
        self.make_buffers_writable()
        known = {name: value for name, value in values.items() if name in self.others}
        self._module.load_state_dict(self.as_state_dict(known), strict=False)


def weight_decoded_by(name: str, value: object = None) -> str:
    """The name of the weight that this entry of a state dict may be a part of the scales of."""
    layer, found, _ = f".{name}".rpartition("." if isinstance(value, Scales) else ".weight.")
    return f"{layer.removesuffix('.weight')}.weight"[1:] if found else ""


def _is_quantised_weight(parameter: torch.Tensor) -> bool:
    return isinstance(parameter, Packed) and not isinstance(parameter, Scales)


def is_frozen(param: ShardedParam) -> bool:
    return not param.flat.trainable and not param.parameter.requires_grad
