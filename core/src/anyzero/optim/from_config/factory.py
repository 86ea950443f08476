"""Build the torch optimizer and the scheduler that a config names."""

from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, TypeVar

import torch
from pydantic import ValidationError
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from anyzero.config import Config, validate
from anyzero.config.reader import is_comment
from anyzero.config.section import is_auto
from anyzero.errors import ConfigError, warn
from anyzero.optim import classes
from anyzero.optim import schedules as lr_schedules
from anyzero.optim.from_config.muon_groups import muon_groups
from anyzero.optim.from_config.params import (
    AdamParams,
    LambParams,
    LionParams,
    MuonParams,
    OneBitAdamParams,
    OneBitLambParams,
    OneBitParams,
    Params,
    ZeroOneAdamParams,
)
from anyzero.optim.one_bit.checks import check_one_bit, warn_of_transport

T = TypeVar("T")
ParamsT = TypeVar("ParamsT", bound=Params)
_NOT_BUILT = ("muadam", "muadamw", "musgd")
_ONE_BIT: dict[str, type[OneBitParams]] = {
    "onebitadam": OneBitAdamParams,
    "zerooneadam": ZeroOneAdamParams,
    "onebitlamb": OneBitLambParams,
}


def build_optimizer(config: Config, parameters: Iterable[Any], model: nn.Module) -> Optimizer:
    name = (config.optimizer.type or "").strip()
    params = _resolved("optimizer", config.optimizer.params)
    if "max_grad_norm" in params:
        raise ConfigError("optimizer.params.max_grad_norm does not clip. Use gradient_clipping.")
    match name.lower():
        case "adam" | "adamw":
            return _adam(name.lower(), _checked(AdamParams, params, name), parameters)
        case "lion":
            return classes.Lion(parameters, **_checked(LionParams, params, name).given())
        case "lamb":
            return classes.Lamb(parameters, **_checked(LambParams, params, name).given())
        case "muon":
            return classes.Muon(muon_groups(_checked(MuonParams, params, name), parameters, model))
    known = _subclasses(classes, Optimizer) | _subclasses(torch.optim, Optimizer)
    if schema := _ONE_BIT.get(name.lower()):
        checked = _checked(schema, params, name)
        warn_of_transport(checked.comm_backend_name, checked.cuda_aware)
        optimizer = _construct("optimizer", name, known, parameters, checked.given())
        check_one_bit(optimizer, config)
        return optimizer
    return _construct("optimizer", name, known, parameters, params)


def build_scheduler(config: Config, optimizer: Optimizer | None) -> LRScheduler | None:
    """`None` if the config has no scheduler, or there is no optimizer for it to drive."""
    section = config.scheduler
    if optimizer is None or (section.type is None and not section.params):
        return None
    known = _subclasses(lr_schedules, LRScheduler) | _subclasses(
        torch.optim.lr_scheduler, LRScheduler
    )
    params = _resolved("scheduler", section.params)
    return _construct("scheduler", (section.type or "").strip(), known, optimizer, params)


def _adam(name: str, params: AdamParams, parameters: Iterable[Any]) -> Optimizer:
    decoupled = name == "adamw" or params.adam_w_mode
    # DeepSpeed's own Adam decays by 0 unless told, and `torch_adam` brings torch's default.
    given = {"weight_decay": 0.01 if decoupled and params.torch_adam else 0.0, **params.given()}
    if given.pop("bias_correction", True):
        return (torch.optim.AdamW if decoupled else torch.optim.Adam)(parameters, **given)
    if given.pop("amsgrad", False) | given.pop("maximize", False):
        raise ConfigError(
            "optimizer.params.bias_correction cannot be off with amsgrad or maximize."
        )
    return classes.Adam(
        parameters, **given, decoupled_weight_decay=decoupled, bias_correction=False
    )


def _resolved(section: str, params: Mapping[str, Any]) -> dict[str, Any]:
    params = {key: value for key, value in params.items() if not is_comment(key)}
    if unresolved := [key for key, value in params.items() if is_auto(value)]:
        raise ConfigError(
            f'{section}.params.{unresolved[0]} is "auto", which is for a client such as '
            "transformers to fill in. Give it a value."
        )
    return params


def _checked(schema: type[ParamsT], given: Mapping[str, Any], name: str) -> ParamsT:
    params = validate(schema, given, "optimizer.params.")
    for key in params.model_extra or {}:
        warn(f"The config key 'optimizer.params.{key}' is ignored: {name} has no such setting.")
    for key in ("lr", "muon_lr", "adam_lr"):
        if key in schema.model_fields and key in given and given[key] is None:
            warn(f"optimizer.params.{key} is null, so {name} uses its default. Give it a number.")
    return params


def _subclasses(module: ModuleType, base: type[T]) -> dict[str, Callable[..., T]]:
    return {
        name: found
        for name, found in vars(module).items()
        if isinstance(found, type) and issubclass(found, base) and found is not base
        if not name.startswith("_")
    }


def _construct(
    section: str, name: str, known: Mapping[str, Callable[..., T]], subject: Any, params: Any
) -> T:
    found = {key.lower(): constructor for key, constructor in known.items()}.get(name.lower())
    if found is None:
        problem = "anyzero has not built" if name.lower() in _NOT_BUILT else "is unknown"
        raise ConfigError(
            f"{section}.type is {name!r}, which {problem}. Use one of {', '.join(sorted(known))}, "
            f"or pass your own {section} to initialize."
        )
    try:
        return found(subject, **params)
    except ValidationError as error:
        problems = "; ".join(dict.fromkeys(f"{e['loc'][0]}: {e['msg']}" for e in error.errors()))
        raise ConfigError(f"{section}.params does not suit {name}: {problems}.") from None
    except (TypeError, ValueError, KeyError) as error:
        raise ConfigError(f"{section}.params does not suit {name}: {error}") from error
