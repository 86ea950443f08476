"""Make bitsandbytes' 4-bit and 8-bit layers fit to be sharded, without changing their results.

They keep their scales where torch does not look, and write to their own parameters in forward.
So a layer that is *taken over* has its scales registered, and its parameters kept as they are.
"""

import copy
import json
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from anyzero.errors import AnyzeroError
from anyzero.zero.owners import owner_of
from anyzero.zero.params.packed import Packed, Scales
from anyzero.zero.params.placeholder import guard_state_dict, is_placeholder

_ABSMAX, _OFFSET, _SETTINGS = "weight.absmax", "weight.nested_offset", "weight.quant_state."

_Homes = dict[str, tuple[Any, str]]
"""By a tensor's key in the layer's state dict: the object that has it, and under what name."""


def quantised_weight(layer: nn.Module) -> Any:
    """The layer's weight if it is one that bitsandbytes has quantised, or will when it is moved."""
    if "bitsandbytes" not in sys.modules:
        return None
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    return weight if is_quantised(weight) else None


def is_quantised(parameter: Any) -> bool:
    if not (library := sys.modules.get("bitsandbytes.nn.modules")):
        return False
    is_8bit = isinstance(parameter, library.Int8Params) and not parameter.has_fp16_weights
    return (is_8bit or isinstance(parameter, library.Params4bit)) and not parameter.is_meta


def is_repacked(weight: Any) -> bool:
    """Whether a forward on the CPU has put it in a layout that has no backward."""
    return bool(getattr(getattr(weight, "quant_state", None), "packing_format_for_cpu", False))


def take_over(layer: Any, weight: Any, *, shards_scales: bool) -> None:
    """It may be called any number of times. If the scales are to be sharded, they are a parameter.

    `weight` need not be on the layer yet.
    """
    if not isinstance(weight, _Weight):
        mixin = _Weight4bit if hasattr(weight, "quant_state") else _Weight8bit
        weight.__class__ = _with_mixin(mixin, weight.__class__)
    weight.requires_grad_(False)  # bitsandbytes gives it no gradient
    if not getattr(layer, "_is_taken_over", False):
        _adapt(layer)
    if not weight.is_packed:
        if shards_scales and not hasattr(layer, name := _attribute(weight.key_of_scales)):
            layer.register_parameter(name, None)  # it may come while `Module.to` iterates
        return
    weight.unpack_state(layer)
    if shards_scales:
        _register(layer, weight, weight.key_of_scales, as_parameter=True)


def register_the_rest(layer: Any, weight: Any) -> None:
    """Make buffers of the tensors that stay whole, so that all ranks get rank 0's, on the device.

    Not while transformers loads the model, which would empty them.
    """
    for key in weight.homes():
        _register(layer, weight, key, as_parameter=False)


def _register(layer: Any, weight: Any, key: str, *, as_parameter: bool) -> None:
    name, (home, attribute) = _attribute(key), weight.homes()[key]
    scales = getattr(home, attribute).requires_grad_(False)  # a script may have unfrozen all floats
    if dict(layer.named_parameters(recurse=False)).get(name) is scales:
        return
    if not isinstance(scales, Scales):  # the copy lets go of a checkpoint's mapped file
        scales = Scales(scales.detach().clone(), requires_grad=False)
        setattr(home, attribute, scales)
        weight.unpack_state(layer)
    if hasattr(layer, name) and not (as_parameter and getattr(layer, name) is None):
        delattr(layer, name)
    if as_parameter:
        layer.register_parameter(name, scales)
    else:
        layer.register_buffer(name, scales, persistent=False)  # bitsandbytes saves it by itself


def state_dict_key(name: str) -> str:
    """That of a layer's parameter, which for the scales is not its name."""
    return _ABSMAX if name == _attribute(_ABSMAX) else name


def _attribute(key: str) -> str:
    return key.replace(".", "_")


# ---- Weights -------------------------------------------------------------------------------------


@cache
def _with_mixin(mixin: type, original: type) -> type:
    return type(original.__name__, (mixin, original), {})  # peft goes by the name


class _Weight(Packed):
    """What the class of a weight gains when its layer is taken over."""

    key_of_scales: str
    """The one that grows with the weight."""

    @property
    def is_packed(self) -> bool:
        raise NotImplementedError

    def homes(self) -> _Homes:
        raise NotImplementedError

    def unpack_state(self, layer: Any) -> None:
        """Do now what the layer's first forward would do to the weight's attributes."""

    def quantise(self: Any, device: torch.device) -> None:
        self._quantize(device)  # what `to` does, but that leaves an 8-bit one that is there already

    def scales(self) -> list[Any]:
        return [getattr(*home) for home in self.homes().values()] if self.is_packed else []

    def is_floating_point(self: Any) -> bool:
        return not self.is_packed and torch.is_floating_point(self)

    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        """bitsandbytes' own makes a new parameter and new scales, even if nothing is to change."""
        is_empty = is_placeholder(self) and not ((owner := owner_of(self)) and owner.is_running)
        if not (self.is_packed or is_empty):  # `initialize` quantises one that is empty now
            return super().to(*args, **kwargs)  # type: ignore[misc]
        moved = torch.Tensor.to(self, *args, **kwargs)
        if self.is_packed and moved.device != self.device:
            for scales in self.scales():
                if not owner_of(scales):
                    scales.data = scales.data.to(moved.device)
        return moved


class _Weight4bit(_Weight):
    """The part of that for a `Params4bit`."""

    key_of_scales = _ABSMAX
    bnb_quantized: bool
    quant_state: Any

    @property
    def is_packed(self) -> bool:
        return self.bnb_quantized and self.quant_state is not None

    def homes(self) -> _Homes:
        state = self.quant_state
        homes: _Homes = {_ABSMAX: (state, "absmax"), "weight.quant_map": (state, "code")}
        if state.nested:
            homes["weight.nested_absmax"] = state.state2, "absmax"
            homes["weight.nested_quant_map"] = state.state2, "code"
            homes[_OFFSET] = state, "offset"
        return homes

    def view(self: Any, *shape: Any, **kwargs: Any) -> Any:
        """The graph keeps this view even after backward, and with it the whole unit's memory."""
        if shape == (-1, 1) and self.shape[1:] == (1,):
            return self
        return torch.Tensor.view(self, *shape, **kwargs)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        """bitsandbytes' own would copy the whole flat, and part the scales from their layer."""
        twin = memo[id(self)] = copy.copy(self)
        twin.data = self.detach().clone()
        twin.quant_state = copy.deepcopy(self.quant_state, memo)
        twin.module = memo.get(id(self.module))
        return twin


class _Weight8bit(_Weight):
    """The part of that for an `Int8Params`."""

    key_of_scales = "SCB"

    @property
    def is_packed(self: Any) -> bool:
        return bool(self.dtype == torch.int8)

    def homes(self) -> _Homes:
        return {"SCB": (self, "SCB")}

    def unpack_state(self: Any, layer: Any) -> None:
        self.CB = None  # it views the memory that the weight came in
        if state := getattr(layer, "state", None):
            self.SCB = state.SCB if self.SCB is None else self.SCB
            state.CB, state.SCB = self, self.SCB

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        values, scales = self.detach().clone(), copy.deepcopy(self.SCB, memo)
        twin = memo[id(self)] = type(self)(values, requires_grad=False, SCB=scales)
        return twin


# ---- Layers --------------------------------------------------------------------------------------


def _adapt(layer: Any) -> None:
    layer._is_taken_over = True
    layer.support_avx512bf16_for_cpu = False  # or an evaluation would repack the weight for good
    layer.register_state_dict_post_hook(_hide_scales)
    layer.register_load_state_dict_pre_hook(_load_scales)
    if isinstance(layer, nn.Linear):
        vars(layer)["forward"] = partial(_forward, layer, layer.forward)


def _forward(layer: Any, forward: Callable[..., Any], x: torch.Tensor) -> Any:
    """bitsandbytes would change the bias's own dtype, so it is shown a cast copy."""
    bias, dtype = layer.bias, getattr(layer, "compute_dtype", None) or x.dtype
    if bias is None or bias.dtype == dtype:
        return forward(x)
    vars(layer)["bias"] = bias.to(dtype)
    try:
        return forward(x)
    finally:
        del vars(layer)["bias"]


def _hide_scales(layer: Any, state: dict[str, Any], prefix: str, _: object) -> None:
    """A state dict has them only under the name that bitsandbytes gives them."""
    guard_state_dict(layer, state, prefix, None)  # which goes by the parameter's own name
    scales = state.pop(prefix + _attribute(_ABSMAX), None)
    # After peft has merged an adapter, the weight has other scales.
    if scales is not None and layer.weight.quant_state.absmax is layer.weight_absmax:
        state[prefix + _ABSMAX] = scales


@torch.no_grad()
def _load_scales(layer: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A 4-bit layer saves its scales, but would load only the codes."""
    weight = layer.weight
    if not (isinstance(weight, _Weight4bit) and weight.is_packed):
        return
    ours = f"{prefix}{_SETTINGS}bitsandbytes__{weight.quant_state.quant_type}"
    if (settings := state.pop(ours, None)) is not None:
        offset = json.loads(bytes(settings.tolist())).get("nested_offset")
        if (offset is not None) != weight.quant_state.nested:
            raise _quantised_otherwise(prefix)
        if offset is not None:
            state[prefix + _OFFSET] = torch.tensor(offset, dtype=torch.float32)
    if any(key.startswith(prefix + _SETTINGS) for key in state):
        raise _quantised_otherwise(prefix)
    parameters = dict(layer.named_parameters(recurse=False))
    for key, home in weight.homes().items():
        if (values := state.pop(prefix + key, None)) is None:
            continue
        if parameters.get(_attribute(key)) is getattr(*home):
            state[prefix + _attribute(key)] = values
        else:
            getattr(*home).copy_(values)


def _quantised_otherwise(prefix: str) -> AnyzeroError:
    return AnyzeroError(
        f"{prefix}weight was quantised in another way in that state dict. Load the model with the "
        "bnb_4bit_quant_type and the bnb_4bit_use_double_quant that it was saved with."
    )
