"""Tensors that stand where a script expects a view of a weight, but are copies of its values."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from anyzero._torch_private import without_subclass_dispatch
from anyzero.errors import AnyzeroError
from anyzero.zero.params.torch_calls import changed_by, name_of, needs_no_values, tensors_among


class WeightCopy(torch.Tensor):
    """A copy whose subclass decides what a write to it does.

    Saved, deep-copied or made a parameter, it is an ordinary tensor.
    """

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(torch.Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), self.detach().clone().requires_grad_(self.requires_grad))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(self, nn.Parameter):  # which only marks a tensor of another class as one
            vars(self).clear()
            super().__setattr__("__class__", nn.Parameter)


class ReadOnlyCopy(WeightCopy):
    """A state dict's entry that was decoded or gathered into host memory, or a view of one."""

    weight_device: torch.device

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if needs_no_values(name):
            with without_subclass_dispatch():
                return func(*args, **kwargs)
        if any(isinstance(t, cls) for t in tensors_among([changed_by(func, args, kwargs)])):
            raise AnyzeroError(
                "This entry of the state dict is a copy of a quantised or sharded weight, so a "
                "write to it would be lost. Write to a clone, or to the weight inside "
                "`with anyzero.zero.GatheredParameters(parameters, modifier_rank=0):`."
            )
        copies = [t for t in tensors_among([*args, *kwargs.values()]) if isinstance(t, cls)]
        args, kwargs = _plain(args), {key: _plain(value) for key, value in kwargs.items()}
        protect_array(name, result := func(*args, **kwargs))
        if name in ("cpu", "to") and result is args[0] and is_plain_view(result, of=copies[0]):
            weight = result.new_empty(0, device=copies[0].weight_device)
            if func(weight, *args[1:], **kwargs) is not weight:  # the script expects a copy
                return result.clone()
        for tensor in tensors_among([result]):
            for source in copies:
                if is_plain_view(tensor, of=source):
                    make_read_only(tensor, source.weight_device)
        return result


def make_read_only(tensor: torch.Tensor, weight_device: torch.device) -> None:
    tensor.__class__ = ReadOnlyCopy
    vars(tensor)["weight_device"] = weight_device


def _plain(value: Any) -> Any:
    """An argument, with an ordinary alias in place of each `ReadOnlyCopy`."""
    if isinstance(value, list | tuple) and any(True for _ in tensors_among(value)):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value.as_subclass(torch.Tensor) if isinstance(value, ReadOnlyCopy) else value


def is_plain_view(tensor: torch.Tensor, of: torch.Tensor) -> bool:
    """Whether it is an ordinary tensor that shares the other's memory."""
    with suppress(RuntimeError):  # a sparse tensor, or one inside `vmap`, has no storage
        return type(tensor) is torch.Tensor and tensor.untyped_storage() is of.untyped_storage()
    return False


def protect_array(name: str, result: Any) -> None:
    """Make the result of a call of that name read-only if it is NumPy's, whose writes go unseen."""
    if name in ("numpy", "__array__"):
        result.flags.writeable = False
