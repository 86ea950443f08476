"""`tp_model_init`, which asks for tensor parallelism ahead of `initialize`."""

import weakref
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from anyzero.config import Config, ConfigSource
from anyzero.errors import ConfigError
from anyzero.hal.collectives import Group
from anyzero.zero.plan.precision import low_precision

_Model = TypeVar("_Model", bound=nn.Module)


class _Request(NamedTuple):
    """The arguments of one call."""

    size: int
    dtype: torch.dtype | None
    group: Group


_requests = weakref.WeakKeyDictionary[nn.Module, _Request]()


def tp_model_init(
    model: _Model,
    tp_size: int,
    dtype: torch.dtype | None,
    config: ConfigSource | None = None,
    tp_group: Group = None,
) -> _Model:
    """Have `initialize` split this model over `tp_size` ranks. It is returned unchanged.

    The config that counts is `initialize`'s, which must agree with `tp_size` and `dtype`.
    """
    if not isinstance(model, nn.Module) or type(tp_size) is not int or tp_size < 1:
        raise ConfigError("tp_model_init needs a torch.nn.Module, and a tp_size of 1 or more.")
    if tp_group is not None and (ranks := dist.get_world_size(tp_group)) != tp_size:
        raise ConfigError(f"tp_size is {tp_size}, but tp_group has {ranks} ranks.")
    _requests[model] = _Request(tp_size, dtype, tp_group)
    return model


def with_requested_size(document: dict[str, Any], model: object) -> dict[str, Any]:
    """The config, with the size that `tp_model_init` was given for the model."""
    section = document.get("tensor_parallel") or {}
    if not (request := _request_for(model)) or not isinstance(section, Mapping):
        return document
    if (size := section.get("autotp_size")) not in (None, "auto", 0, request.size):
        raise ConfigError(
            f"tensor_parallel.autotp_size is {size}, but tp_model_init was given {request.size}. "
            "Change one of them."
        )
    return document | {"tensor_parallel": {**section, "autotp_size": request.size}}


def requested_mpu(model: object, config: Config, mpu: Any) -> Any:
    """The script's `mpu`, or one with its `tp_group`. Raise if the request does not fit."""
    if not (request := _request_for(model)):
        return mpu
    if request.dtype and (dtype := low_precision(config)) not in (None, request.dtype):
        raise ConfigError(
            f"The config computes in {dtype}, but tp_model_init was given {request.dtype}. "
            "Change one of them."
        )
    if request.group is None:
        return mpu
    if mpu is not None:
        raise ConfigError("Both mpu= and tp_model_init's tp_group give the groups. Keep one.")
    return mpu_with(request.group)


def mpu_with(tensor_group: Group) -> Any:
    return SimpleNamespace(get_tensor_model_parallel_group=lambda: tensor_group)


def _request_for(model: object) -> _Request | None:
    """A wrapper, such as peft's, may have come around the model since."""
    modules = model.modules() if _requests and isinstance(model, nn.Module) else ()
    return next((_requests[module] for module in modules if module in _requests), None)
