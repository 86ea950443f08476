"""Build the torch optimizer that a config names."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch.optim import Optimizer

from anyzero.config import Config, validate
from anyzero.config.reader import is_comment
from anyzero.config.section import is_auto
from anyzero.errors import ConfigError, warn
from anyzero.optim.fused_adam import suits_fused_adam

_Beta = Annotated[float, Field(ge=0, lt=1)]
_Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_DEEPSPEED_ONLY = "lamb lion muon muadam muadamw musgd onebitadam onebitlamb zerooneadam".split()


class _AdamParams(BaseModel):
    model_config = ConfigDict(extra="allow")

    lr: _Rate = 1e-3
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    eps: _Rate = 1e-8
    weight_decay: _Rate | None = None
    adam_w_mode: bool = True
    bias_correction: bool = True
    amsgrad: bool = False
    maximize: bool = False
    torch_adam: Any = False
    # These choose among implementations of the same arithmetic.
    foreach: Any = None
    fused: Any = None
    set_grad_none: Any = None
    fp32_optimizer_states: Any = None


def build_optimizer(config: Config, parameters: Iterable[Any]) -> Optimizer:
    name, params = (config.optimizer.type or "").strip(), config.optimizer.params
    params = {key: value for key, value in params.items() if not is_comment(key)}
    if unresolved := [key for key, value in params.items() if is_auto(value)]:
        raise ConfigError(
            f'optimizer.params.{unresolved[0]} is "auto", which is for a client such as '
            "transformers to fill in. Give it a value."
        )
    if "max_grad_norm" in params:
        raise ConfigError("optimizer.params.max_grad_norm does not clip. Use gradient_clipping.")
    if name.lower() in ("adam", "adamw"):
        return _adam(name.lower(), validate(_AdamParams, params, "optimizer.params."), parameters)
    optimizer_class = _torch_optimizer(name)
    try:
        return optimizer_class(parameters, **params)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"optimizer.params does not suit {name}: {error}") from error


def _adam(name: str, params: _AdamParams, parameters: Iterable[Any]) -> Optimizer:
    for key in params.model_extra or {}:
        warn(f"The config key 'optimizer.params.{key}' is ignored: Adam has no such setting.")
    decoupled = name == "adamw" or params.adam_w_mode
    # DeepSpeed's own Adam decays by 0 unless told, and `torch_adam` brings torch's default.
    default_decay = 0.01 if decoupled and params.torch_adam else 0.0
    optimizer = (torch.optim.AdamW if decoupled else torch.optim.Adam)(
        parameters,
        weight_decay=default_decay if params.weight_decay is None else params.weight_decay,
        **params.model_dump(include={"lr", "betas", "eps", "amsgrad", "maximize"}),
    )
    for group in optimizer.param_groups:
        group.setdefault("bias_correction", params.bias_correction)
        if not group["bias_correction"] and not suits_fused_adam(group):
            raise ConfigError("bias_correction cannot be off with amsgrad, maximize or fp64.")
    return optimizer


def _torch_optimizer(name: str) -> Callable[..., Optimizer]:
    classes = {
        known: found
        for known, found in vars(torch.optim).items()
        if isinstance(found, type) and issubclass(found, Optimizer) and found is not Optimizer
        if known.lower() not in _DEEPSPEED_ONLY  # torch's Muon is not DeepSpeed's
    }
    for known, found in classes.items():
        if known.lower() == name.lower():
            return found
    problem = "anyzero has not built yet" if name.lower() in _DEEPSPEED_ONLY else "is unknown"
    raise ConfigError(
        f"optimizer.type is {name!r}, which {problem}. Use one of {', '.join(sorted(classes))}, "
        "or pass an optimizer to initialize."
    )


def build_scheduler(config: Config, optimizer: Optimizer | None) -> Any:
    if config.scheduler.type is not None:
        raise ConfigError("The config's scheduler is not built yet. Pass lr_scheduler=.")
